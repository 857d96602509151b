"""The GEMMs that consume a band.

- `pv_product` reduces over the keys: the result probs·v or, backward, q's gradient.
- `dkv_product` reduces over the queries: the gradients of k and v.

Nothing past a row's end is read. Tensors of queries start at the band's first row.

The zeros above the diagonal would carry a NaN or an infinity to positions that do not depend on it. So a CTA
whose sum is not finite computes it again, with a mask.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.dependent_launch import pdl_launch_dependents, pdl_wait
from kcli.kernels.common.numerics import all_finite, dot
from kcli.kernels.mta.layer.bands import BAND_ARGUMENTS, Band, plane_start, row_end, row_start
from kcli.kernels.mta.layer.config import ProductConfig, dkv_config, pv_config
from kcli.kernels.mta.layer.heads import Strides, load_rows, open_head, store_rows
from kcli.kernels.runtime.compat import zero_unless
from kcli.kernels.runtime.config import configured
from kcli.kernels.runtime.device import sm_count
from kcli.kernels.runtime.integers import ceil_div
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
    key_strides: Strides,
    out_strides: Strides,
    scale: tl.tensor,
    origin: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    plane, dims = tl.program_id(0), tl.program_id(1) * BLOCK_DIM + tl.arange(0, BLOCK_DIM)
    first_row = first + (tl.num_programs(2) - 1 - tl.program_id(2)) * BLOCK_ROWS  # the longest first
    rows = first_row + tl.arange(0, BLOCK_ROWS)
    key_head = open_head(keys_ptr, key_strides, plane, HEADS, GROUP)
    ends = zero_unless(rows < end, row_end(rows))
    band_ptr += plane_start(plane, origin, end) + row_start(rows, origin)[:, None]

    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    total = tl.zeros([BLOCK_ROWS, BLOCK_DIM], tl.float32)
    end_col = tl.minimum(first_row + BLOCK_ROWS, end)
    for MASKED in tl.static_range(2):
        if not MASKED or not all_finite(total):
            total = tl.zeros_like(total)
            for col in tl.range(0, end_col, _step(BLOCK_COLS, MASKED), num_stages=1 if MASKED else None):
                cols = col + tl.arange(0, _step(BLOCK_COLS, MASKED))
                tile = tl.load(band_ptr + cols[None, :], mask=cols[None, :] < ends[:, None], other=0.0)
                mask = cols[None, :] <= rows[:, None] if MASKED else None
                total = _masked_dot(tile, mask, load_rows(key_head, cols, end, dims, HEAD_DIM), total)
    out_head = open_head(out_ptr, out_strides, plane, HEADS)
    store_rows(out_head, rows - first, end - first, dims, HEAD_DIM, total * scale, ADD)


@triton.jit(do_not_specialize=BAND_ARGUMENTS)
def dkv_kernel(
    band_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    out_ptr: tl.tensor,
    query_strides: Strides,
    out_strides: Strides,
    scale: tl.tensor,
    origin: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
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
    total = tl.zeros([BLOCK_COLS, BLOCK_DIM], tl.float32)
    first_row = tl.maximum(first, first_col)
    for MASKED in tl.static_range(2):
        if not MASKED or not all_finite(total):
            total = tl.zeros_like(total)
            for row in tl.range(first_row, end, _step(BLOCK_ROWS, MASKED), num_stages=1 if MASKED else None):
                rows = row + tl.arange(0, _step(BLOCK_ROWS, MASKED))
                is_stored = cols[None, :] < zero_unless(rows < end, row_end(rows))[:, None]
                tile = tl.load(band_ptr + row_start(rows, origin)[:, None], mask=is_stored, other=0.0)
                queries = load_rows(query_head, rows - first, end - first, dims, HEAD_DIM)
                mask = cols[:, None] <= rows[None, :] if MASKED else None
                total = _masked_dot(tl.trans(tile), mask, queries, total)
    out_head = open_head(out_ptr, out_strides, plane, HEADS)
    store_rows(out_head, cols, end, dims, HEAD_DIM, total * scale, ADD)


class _Options(NamedTuple):
    band: Band
    scale: float
    add: bool


def pv_product(source: Tensor, keys: Tensor, out: Tensor, band: Band, scale: float, add: bool) -> None:
    _prepare_pv((keys, out), _Options(band, scale, add))(source, keys, out)


def dkv_product(source: Tensor, queries: Tensor, out: Tensor, band: Band, scale: float, add: bool) -> None:
    """`out` has a head for each query head."""
    _prepare_dkv((queries, out), _Options(band, scale, add))(source, queries, out)


def _arguments(out: Tensor, options: _Options, config: ProductConfig) -> dict[str, Any]:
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
def _prepare_pv(tensors: tuple[Tensor, Tensor], options: _Options) -> Launch:
    (keys, out), band = tensors, options.band
    _, kv_heads, _, head_dim = keys.shape
    config = pv_config(head_dim, keys.itemsize, band.rows, fills_the_gpu=band.planes >= sm_count(keys.device))
    config = configured(config, keys.device, **band.problem(keys.itemsize), head_dim=head_dim)
    grid = band.planes, ceil_div(head_dim, config.block_dim), ceil_div(band.rows, config.block_rows)
    return Launch(
        pv_kernel,
        grid,
        key_strides=Strides(*keys.stride()),
        GROUP=band.heads // kv_heads,
        **_arguments(out, options, config),
    )


@cache_by_layout
def _prepare_dkv(tensors: tuple[Tensor, Tensor], options: _Options) -> Launch:
    (queries, out), band = tensors, options.band
    config = dkv_config(out.shape[3], queries.itemsize)
    config = configured(config, out.device, **band.problem(queries.itemsize), head_dim=out.shape[3])
    grid = band.planes, ceil_div(out.shape[3], config.block_dim), ceil_div(band.end, config.block_cols)
    return Launch(
        dkv_kernel, grid, query_strides=Strides(*queries.stride()), **_arguments(out, options, config)
    )
