"""The GEMM that fills a band: the scores q·kᵀ or, backward, grad_out·vᵀ.

A CTA keeps a block of queries, and multiplies it with a span of keys. Nothing past a row's end is computed.
"""

import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.dependent_launch import pdl_launch_dependents, pdl_wait
from kcli.kernels.common.numerics import dot
from kcli.kernels.mta.layer.bands import BAND_ARGUMENTS, Band, is_stored, plane_start, row_end, row_start
from kcli.kernels.mta.layer.config import qk_config
from kcli.kernels.mta.layer.documents import document_at, is_visible
from kcli.kernels.mta.layer.heads import Strides, load_rows, open_head
from kcli.kernels.runtime.config import configured
from kcli.kernels.runtime.integers import ceil_div
from kcli.kernels.runtime.launch import Launch, cache_by_layout, compiler_options, pdl_options


@triton.jit(do_not_specialize=BAND_ARGUMENTS)
def qk_kernel(
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    band_ptr: tl.tensor,
    documents_ptr: tl.tensor,  # or None
    query_strides: Strides,
    key_strides: Strides,
    scale: tl.tensor,
    origin: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr,
    RIGHT_ALIGNED: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    SPAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    plane, first_col = tl.program_id(0), tl.program_id(1) * SPAN
    first_row = first + (tl.num_programs(2) - 1 - tl.program_id(2)) * BLOCK_ROWS
    end_col = tl.minimum(first_col + SPAN, row_end(tl.minimum(first_row + BLOCK_ROWS, end) - 1))
    rows, dims = first_row + tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_DIM)
    band_ptr += plane_start(plane, origin, end) + row_start(rows, origin)[:, None]

    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    first_stored = document_at(documents_ptr, plane // HEADS, first_row, length).first_stored
    first_col = tl.maximum(first_col, first_stored // BLOCK_COLS * BLOCK_COLS)
    if first_col >= end_col:
        return
    documents = document_at(documents_ptr, plane // HEADS, rows[:, None], length)
    shift = document_at(documents_ptr, plane // HEADS, end - 1, length).first_key if RIGHT_ALIGNED else 0
    query_head = open_head(queries_ptr, query_strides, plane, HEADS)
    key_head = open_head(keys_ptr, key_strides, plane, HEADS, GROUP)
    queries: tl.tuple = ()  # in slices, so that a head size such as 96 is not padded
    for dim in tl.static_range(0, HEAD_DIM, BLOCK_DIM):
        queries = queries + (load_rows(query_head, rows - first, end - first, dim + dims, HEAD_DIM),)
    for col in range(first_col, end_col, BLOCK_COLS):
        cols = col + tl.arange(0, BLOCK_COLS)
        product = tl.zeros([BLOCK_ROWS, BLOCK_COLS], tl.float32)
        for part in tl.static_range(len(queries)):
            keys = load_rows(key_head, cols - shift, end - shift, part * BLOCK_DIM + dims, HEAD_DIM)
            product = dot(queries[part], tl.trans(keys), product)
        visible = is_visible(cols[None, :], documents.first_key, rows[:, None])
        stored = is_stored(cols[None, :], documents.first_stored, rows[:, None], rows[:, None] < end)
        tl.store(band_ptr + cols[None, :], tl.where(visible, product * scale, 0.0), mask=stored)


def qk_product(
    queries: Tensor, keys: Tensor, target: Tensor, documents: Tensor | None, band: Band, scale: float
) -> None:
    """`queries` starts at the band's first row."""
    _prepare((queries, keys), (band, scale))(queries, keys, target, documents)


@cache_by_layout
def _prepare(tensors: tuple[Tensor, Tensor], options: tuple[Band, float]) -> Launch:
    (queries, keys), (band, scale) = tensors, options
    _, kv_heads, _, head_dim = keys.shape
    config = qk_config(head_dim, keys.itemsize, band.rows)
    config = configured(config, keys.device, **band.problem(keys.itemsize), head_dim=head_dim)
    return Launch(
        qk_kernel,
        (band.planes, ceil_div(band.end, config.span), ceil_div(band.rows, config.block_rows)),
        query_strides=Strides(*queries.stride()),
        key_strides=Strides(*keys.stride()),
        scale=scale,
        **band.arguments,
        RIGHT_ALIGNED=band.right_aligned,
        GROUP=band.heads // kv_heads,
        HEAD_DIM=head_dim,
        BLOCK_ROWS=config.block_rows,
        BLOCK_COLS=config.block_cols,
        BLOCK_DIM=config.block_dim,
        SPAN=config.span,
        **compiler_options(config),
        **pdl_options(keys.device),
    )
