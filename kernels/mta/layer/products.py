"""The GEMMs that consume a band.

- `pv_product` reduces over the keys: the result probs·v or, backward, q's gradient. With few rows,
  as in decoding, CTAs split the keys (split-KV), and a second kernel sums their partials.
- `dkv_product` reduces over the queries: the gradients of k and v.

Nothing past a row's end is read. Tensors of queries start at the band's first row.

The zeros above the diagonal would carry a NaN or an infinity to positions that do not depend on it. So a CTA
whose sum is not finite computes it again, with a mask.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.dependent_launch import pdl_launch_dependents, pdl_wait
from kcli.kernels.common.numerics import all_finite, dot
from kcli.kernels.mta.layer.bands import (
    BAND_ARGUMENTS,
    MAX_SPLITS,
    Band,
    count_splits,
    is_stored,
    plane_start,
    row_start,
)
from kcli.kernels.mta.layer.config import DKVConfig, PVConfig, dkv_config, pv_config
from kcli.kernels.mta.layer.documents import Document, document_at, is_visible
from kcli.kernels.mta.layer.heads import Strides, load_rows, open_head, store_rows
from kcli.kernels.runtime.config import configured
from kcli.kernels.runtime.device import sm_count
from kcli.kernels.runtime.integers import ceil_div, next_power_of_2
from kcli.kernels.runtime.launch import Launch, cache_by_layout, compiler_options, pdl_options


@triton.constexpr_function
def _step(block: int, masked: bool) -> int:
    """The masked loop takes short steps, or it would set the whole kernel's register count."""
    return 32 if masked else block


@triton.jit
def _masked_dot(tile: tl.tensor, mask: tl.tensor, vectors: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`dot` over the tile's entries that the mask keeps. With no mask, it is a plain `dot`."""
    if mask is not None:
        finite = tl.abs(vectors) < float("inf")
        total = tl.where(tl.dot(mask.to(tl.float16), (~finite).to(tl.float16)) > 0, float("nan"), total)
        tile, vectors = tl.where(mask, tile, 0.0), tl.where(finite, vectors, 0.0)
    return dot(tile, vectors, total)


@triton.jit(do_not_specialize=BAND_ARGUMENTS)
def pv_kernel(
    band_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    out_ptr: tl.tensor,
    documents_ptr: tl.tensor,  # or None
    key_strides: Strides,
    out_strides: Strides,
    scale: tl.tensor,
    origin: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr,
    RIGHT_ALIGNED: tl.constexpr,
    SPLIT_KV: tl.constexpr,  # then `out` has a copy of the batch for each split
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    SLICES: tl.constexpr = (HEAD_DIM + BLOCK_DIM - 1) // BLOCK_DIM
    plane, dims = tl.program_id(0), tl.program_id(1) % SLICES * BLOCK_DIM + tl.arange(0, BLOCK_DIM)
    first_row = first + (tl.num_programs(2) - 1 - tl.program_id(2)) * BLOCK_ROWS  # the longest first
    rows = first_row + tl.arange(0, BLOCK_ROWS)
    key_head = open_head(keys_ptr, key_strides, plane, HEADS, GROUP)
    band_ptr += plane_start(plane, origin, end) + row_start(rows, origin)[:, None]

    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    documents = document_at(documents_ptr, plane // HEADS, rows[:, None], length)
    shift = document_at(documents_ptr, plane // HEADS, end - 1, length).first_key if RIGHT_ALIGNED else 0
    first_col = document_at(documents_ptr, plane // HEADS, first_row, length).first_stored
    end_col = tl.minimum(first_row + BLOCK_ROWS, end)
    if SPLIT_KV:
        split, splits = tl.program_id(1) // SLICES, tl.num_programs(1) // SLICES
        GRAIN: tl.constexpr = max(BLOCK_COLS, _step(BLOCK_COLS, True))
        span = tl.cdiv(end_col - first_col, splits * GRAIN) * GRAIN
        first_col += split * span
        end_col = tl.minimum(end_col, first_col + span)
        plane += split * tl.num_programs(0)

    total = tl.zeros([BLOCK_ROWS, BLOCK_DIM], tl.float32)
    for MASKED in tl.static_range(2):
        if not MASKED or not all_finite(total):
            total = tl.zeros_like(total)
            for col in tl.range(
                first_col, end_col, _step(BLOCK_COLS, MASKED), num_stages=1 if MASKED else None
            ):
                cols = col + tl.arange(0, _step(BLOCK_COLS, MASKED))
                stored = is_stored(cols[None, :], documents.first_stored, rows[:, None], rows[:, None] < end)
                tile = tl.load(band_ptr + cols[None, :], mask=stored, other=0.0)
                vectors = load_rows(key_head, cols - shift, end - shift, dims, HEAD_DIM)
                mask = is_visible(cols[None, :], documents.first_key, rows[:, None]) if MASKED else None
                total = _masked_dot(tile, mask, vectors, total)
    out_head = open_head(out_ptr, out_strides, plane, HEADS)
    store_rows(out_head, rows - first, end - first, dims, HEAD_DIM, total * scale, ADD)


@triton.jit(do_not_specialize=["splits"])
def sum_splits_kernel(
    partials_ptr: tl.tensor,  # [splits, planes, rows, HEAD_DIM]
    out_ptr: tl.tensor,
    out_strides: Strides,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    plane, row, rows = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    every_split, dims = tl.arange(0, MAX_SPLITS)[:, None], tl.arange(0, BLOCK_DIM)
    offsets = ((every_split * tl.num_programs(0) + plane) * rows + row) * HEAD_DIM + dims[None, :]
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    partials = tl.load(partials_ptr + offsets, (every_split < splits) & (dims < HEAD_DIM)[None, :], 0.0)
    out_head, total = open_head(out_ptr, out_strides, plane, HEADS), tl.sum(partials, 0, keep_dims=True)
    store_rows(out_head, row + tl.arange(0, 1), rows, dims, HEAD_DIM, total, ADD)


@triton.jit(do_not_specialize=BAND_ARGUMENTS)
def dkv_kernel(
    band_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    out_ptr: tl.tensor,
    documents_ptr: tl.tensor,  # or None
    query_strides: Strides,
    out_strides: Strides,
    scale: tl.tensor,
    origin: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    plane, dims = tl.program_id(0), tl.program_id(1) * BLOCK_DIM + tl.arange(0, BLOCK_DIM)
    first_col = tl.program_id(2) * BLOCK_COLS
    cols = first_col + tl.arange(0, BLOCK_COLS)
    query_head = open_head(queries_ptr, query_strides, plane, HEADS)
    band_ptr += plane_start(plane, origin, end) + cols[None, :]

    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    documents = document_at(documents_ptr, plane // HEADS, cols[:, None], length)
    last_document = document_at(documents_ptr, plane // HEADS, first_col + BLOCK_COLS - 1, length)
    first_row, end_row = tl.maximum(first, first_col), tl.minimum(end, last_document.end)
    if ADD and first_row >= end_row:
        return
    total = tl.zeros([BLOCK_COLS, BLOCK_DIM], tl.float32)
    for MASKED in tl.static_range(2):
        if not MASKED or not all_finite(total):
            total = tl.zeros_like(total)
            for row in tl.range(
                first_row, end_row, _step(BLOCK_ROWS, MASKED), num_stages=1 if MASKED else None
            ):
                rows = row + tl.arange(0, _step(BLOCK_ROWS, MASKED))
                stored = is_stored(cols[None, :], 0, rows[:, None], rows[:, None] < end_row)
                tile = tl.load(band_ptr + row_start(rows, origin)[:, None], mask=stored, other=0.0)
                queries = load_rows(query_head, rows - first, end_row - first, dims, HEAD_DIM)
                mask = _is_seen_by(cols[:, None], documents, rows[None, :]) if MASKED else None
                total = _masked_dot(tl.trans(tile), mask, queries, total)
    out_head = open_head(out_ptr, out_strides, plane, HEADS)
    store_rows(out_head, cols, end, dims, HEAD_DIM, total * scale, ADD)


@triton.jit
def _is_seen_by(cols: tl.tensor, documents: Document, rows: tl.tensor) -> tl.tensor:
    return (documents.first_key <= cols) & (cols <= rows) & (rows < documents.end)


class _Options(NamedTuple):
    band: Band
    scale: float
    add: bool


def pv_product(
    source: Tensor, keys: Tensor, out: Tensor, documents: Tensor | None, band: Band, scale: float, add: bool
) -> None:
    multiply, add_up, partials_shape = _prepare_pv((keys, out), _Options(band, scale, add))
    if add_up is None:
        multiply(source, keys, out, documents)
    else:
        multiply(source, keys, partials := out.new_empty(partials_shape, dtype=torch.float32), documents)
        add_up(partials, out)


def dkv_product(
    source: Tensor,
    queries: Tensor,
    out: Tensor,
    documents: Tensor | None,
    band: Band,
    scale: float,
    add: bool,
) -> None:
    """`out` has a head for each query head."""
    _prepare_dkv((queries, out), _Options(band, scale, add))(source, queries, out, documents)


def _arguments(out: Tensor, options: _Options, config: PVConfig | DKVConfig) -> dict[str, Any]:
    return dict(
        out_strides=Strides(*out.stride()),
        scale=options.scale,
        **options.band.arguments,
        HEAD_DIM=out.shape[3],
        ADD=options.add,
        BLOCK_ROWS=config.block_rows,
        BLOCK_COLS=config.block_cols,
        BLOCK_DIM=config.block_dim,
        **compiler_options(config),
        **pdl_options(out.device),
    )


@cache_by_layout
def _prepare_pv(
    tensors: tuple[Tensor, Tensor], options: _Options
) -> tuple[Launch, Launch | None, tuple[int, ...]]:
    """The product and, if it splits the keys, the sum of its partials, and their shape."""
    (keys, out), band = tensors, options.band
    _, kv_heads, _, head_dim = keys.shape
    config = pv_config(head_dim, keys.itemsize, band.rows)
    config = configured(config, keys.device, **band.problem(keys.itemsize), head_dim=head_dim)
    slices, row_blocks = ceil_div(head_dim, config.block_dim), ceil_div(band.rows, config.block_rows)
    wanted = config.ctas_per_sm * sm_count(keys.device) // (band.planes * slices * row_blocks)
    splits = count_splits(band, wanted)
    arguments, add_up = _arguments(out, options, config), None
    if splits > 1:
        add_up = Launch(
            sum_splits_kernel,
            (band.planes, band.rows),
            **{name: arguments[name] for name in ("out_strides", "HEADS", "HEAD_DIM", "ADD")},
            splits=splits,
            BLOCK_DIM=next_power_of_2(head_dim),
            **compiler_options(),
            **pdl_options(out.device),
        )
        plane = band.rows * head_dim
        arguments |= {"out_strides": Strides(band.heads * plane, plane, head_dim, 1), "ADD": False}
    multiply = Launch(
        pv_kernel,
        (band.planes, splits * slices, row_blocks),
        key_strides=Strides(*keys.stride()),
        RIGHT_ALIGNED=band.right_aligned,
        SPLIT_KV=splits > 1,
        GROUP=band.heads // kv_heads,
        **arguments,
    )
    return multiply, add_up, (splits, band.planes, band.rows, head_dim)


@cache_by_layout
def _prepare_dkv(tensors: tuple[Tensor, Tensor], options: _Options) -> Launch:
    (queries, out), band = tensors, options.band
    config = dkv_config(out.shape[3], queries.itemsize)
    config = configured(config, out.device, **band.problem(queries.itemsize), head_dim=out.shape[3])
    grid = band.planes, ceil_div(out.shape[3], config.block_dim), ceil_div(band.end, config.block_cols)
    return Launch(
        dkv_kernel, grid, query_strides=Strides(*queries.stride()), **_arguments(out, options, config)
    )
