"""The matrix products at the two ends of a pass, between a band and vectors [sequences, heads, rows, D].

- `multiply_into_band`: the scores q·kᵀ, and backward grad_out·vᵀ.
- `sum_over_keys`: the result probs·v, and backward q's gradient.
- `sum_over_queries`: the gradients of k and v.

Nothing beyond a row's end is computed, read or written. Vectors of queries hold only the band's rows.

The zeros above the diagonal would carry a NaN or an infinity to positions that do not depend on it. So a
program whose sum is not finite adds it up again, with a mask.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.dependent_launch import early_launch, let_next_start, wait_for_previous
from kcli.kernels.common.numerics import all_finite, dot
from kcli.kernels.mta.layer.bands import BAND_ARGUMENTS, Band, plane_start, row_end, row_start, zero_unless
from kcli.kernels.runtime.device import ceil_div, next_power_of_2, processor_count
from kcli.kernels.runtime.launch import Launch, remember


@triton.jit
def _open_head(
    base_ptr: tl.tensor, strides: tl.tuple, plane: tl.tensor, HEADS: tl.constexpr, GROUP: tl.constexpr = 1
) -> tl.tuple:
    """A plane's head, or the one that its GROUP shares: its address, and its strides."""
    sequence, head = (plane // HEADS).to(tl.int64), (plane % HEADS // GROUP).to(tl.int64)
    return base_ptr + sequence * strides[0] + head * strides[1], strides[2], strides[3]


@triton.jit
def _locate(
    head: tl.tuple, rows: tl.tensor, end: tl.tensor, dims: tl.tensor, HEAD_DIM: tl.constexpr
) -> tl.tuple:
    pointers = head[0] + rows[:, None].to(tl.int64) * head[1] + dims[None, :].to(tl.int64) * head[2]
    return pointers, (rows < end)[:, None] & (dims < HEAD_DIM)[None, :]


@triton.jit
def _load(
    head: tl.tuple, rows: tl.tensor, end: tl.tensor, dims: tl.tensor, HEAD_DIM: tl.constexpr
) -> tl.tensor:
    pointers, mask = _locate(head, rows, end, dims, HEAD_DIM)
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def _put(place: tl.tuple, values: tl.tensor, ADD: tl.constexpr) -> None:
    pointers, mask = place
    if ADD:
        values += tl.load(pointers, mask=mask)
    tl.store(pointers, values, mask=mask)


@triton.constexpr_function
def _step(block: int, masked: bool) -> int:
    """A long masked one would raise the whole kernel's count of registers."""
    return 32 if masked else block


@triton.jit
def _masked_dot(tile: tl.tensor, mask: tl.tensor, vectors: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`dot` over the tile's entries that the mask keeps. Without a mask it is fast."""
    if mask is not None:
        finite = tl.abs(vectors) < float("inf")
        total = tl.where(tl.dot(mask.to(tl.float16), (~finite).to(tl.float16)) > 0, float("nan"), total)
        tile, vectors = tl.where(mask, tile, 0.0), tl.where(finite, vectors, 0.0)
    return dot(tile, vectors, total)


@triton.jit(do_not_specialize=BAND_ARGUMENTS)
def into_band_kernel(
    queries_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    band_ptr: tl.tensor,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    scale: tl.tensor,
    origin: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    SPAN: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program keeps some queries, and multiplies them with a SPAN of keys."""
    plane, first_col = tl.program_id(0), tl.program_id(1) * SPAN
    first_row = first + (tl.num_programs(2) - 1 - tl.program_id(2)) * BLOCK_ROWS
    end_col = tl.minimum(first_col + SPAN, row_end(tl.minimum(first_row + BLOCK_ROWS, end) - 1))
    rows, dims = first_row + tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_DIM)
    ends = zero_unless(rows < end, row_end(rows))
    band_ptr += plane_start(plane, origin, end) + row_start(rows, origin)[:, None]

    wait_for_previous(EARLY)
    let_next_start(EARLY)
    if first_col >= end_col:
        return
    query_head = _open_head(queries_ptr, query_strides, plane, HEADS)
    key_head = _open_head(keys_ptr, key_strides, plane, HEADS, GROUP)
    queries: tl.tuple = ()  # in slices, so that a head size such as 96 is not padded
    for dim in tl.static_range(0, HEAD_DIM, BLOCK_DIM):
        queries = queries + (_load(query_head, rows - first, end - first, dim + dims, HEAD_DIM),)
    for col in range(first_col, end_col, BLOCK_COLS):
        cols = col + tl.arange(0, BLOCK_COLS)
        product = tl.zeros([BLOCK_ROWS, BLOCK_COLS], tl.float32)
        for part in tl.static_range(len(queries)):
            keys = _load(key_head, cols, end, part * BLOCK_DIM + dims, HEAD_DIM)
            product = dot(queries[part], tl.trans(keys), product)
        product = tl.where(cols[None, :] <= rows[:, None], product * scale, 0.0)
        tl.store(band_ptr + cols[None, :], product, mask=cols[None, :] < ends[:, None])


@triton.jit(do_not_specialize=BAND_ARGUMENTS)
def over_keys_kernel(
    band_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    out_ptr: tl.tensor,
    key_strides: tl.tuple,
    out_strides: tl.tuple,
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
    EARLY: tl.constexpr,
) -> None:
    plane, dims = tl.program_id(0), tl.program_id(1) * BLOCK_DIM + tl.arange(0, BLOCK_DIM)
    first_row = first + (tl.num_programs(2) - 1 - tl.program_id(2)) * BLOCK_ROWS  # the longest first
    rows = first_row + tl.arange(0, BLOCK_ROWS)
    key_head = _open_head(keys_ptr, key_strides, plane, HEADS, GROUP)
    ends = zero_unless(rows < end, row_end(rows))
    band_ptr += plane_start(plane, origin, end) + row_start(rows, origin)[:, None]

    wait_for_previous(EARLY)
    let_next_start(EARLY)
    total = tl.zeros([BLOCK_ROWS, BLOCK_DIM], tl.float32)
    end_col = tl.minimum(first_row + BLOCK_ROWS, end)
    for MASKED in tl.static_range(2):
        if not MASKED or not all_finite(total):
            total = tl.zeros_like(total)
            for col in tl.range(0, end_col, _step(BLOCK_COLS, MASKED), num_stages=1 if MASKED else None):
                cols = col + tl.arange(0, _step(BLOCK_COLS, MASKED))
                tile = tl.load(band_ptr + cols[None, :], mask=cols[None, :] < ends[:, None], other=0.0)
                mask = cols[None, :] <= rows[:, None] if MASKED else None
                total = _masked_dot(tile, mask, _load(key_head, cols, end, dims, HEAD_DIM), total)
    out_head = _open_head(out_ptr, out_strides, plane, HEADS)
    _put(_locate(out_head, rows - first, end - first, dims, HEAD_DIM), total * scale, ADD)


@triton.jit(do_not_specialize=BAND_ARGUMENTS)
def over_queries_kernel(
    band_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    out_ptr: tl.tensor,
    query_strides: tl.tuple,
    out_strides: tl.tuple,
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
    EARLY: tl.constexpr,
) -> None:
    plane, dims = tl.program_id(0), tl.program_id(1) * BLOCK_DIM + tl.arange(0, BLOCK_DIM)
    first_col = tl.program_id(2) * BLOCK_COLS
    cols = first_col + tl.arange(0, BLOCK_COLS)
    query_head = _open_head(queries_ptr, query_strides, plane, HEADS)
    band_ptr += plane_start(plane, origin, end) + cols[None, :]

    wait_for_previous(EARLY)
    let_next_start(EARLY)
    total = tl.zeros([BLOCK_COLS, BLOCK_DIM], tl.float32)
    first_row = tl.maximum(first, first_col)
    for MASKED in tl.static_range(2):
        if not MASKED or not all_finite(total):
            total = tl.zeros_like(total)
            for row in tl.range(first_row, end, _step(BLOCK_ROWS, MASKED), num_stages=1 if MASKED else None):
                rows = row + tl.arange(0, _step(BLOCK_ROWS, MASKED))
                is_stored = cols[None, :] < zero_unless(rows < end, row_end(rows))[:, None]
                tile = tl.load(band_ptr + row_start(rows, origin)[:, None], mask=is_stored, other=0.0)
                queries = _load(query_head, rows - first, end - first, dims, HEAD_DIM)
                mask = cols[:, None] <= rows[None, :] if MASKED else None
                total = _masked_dot(tl.trans(tile), mask, queries, total)
    out_head = _open_head(out_ptr, out_strides, plane, HEADS)
    _put(_locate(out_head, cols, end, dims, HEAD_DIM), total * scale, ADD)


def multiply_into_band(queries: Tensor, keys: Tensor, target: Tensor, band: Band, scale: float) -> None:
    _prepare_into_band(
        band, keys.shape[1], keys.shape[3], queries.stride(), keys.stride(), scale, keys.itemsize, keys.device
    )(queries, keys, target)


def sum_over_keys(source: Tensor, keys: Tensor, out: Tensor, band: Band, scale: float, add: bool) -> None:
    _prepare_over_keys(
        band,
        keys.shape[1],
        keys.shape[3],
        keys.stride(),
        out.stride(),
        scale,
        add,
        keys.itemsize,
        keys.device,
    )(source, keys, out)


def sum_over_queries(
    source: Tensor, queries: Tensor, out: Tensor, band: Band, scale: float, add: bool
) -> None:
    """`out` has a head for each of the queries'."""
    _prepare_over_queries(
        band, out.shape[3], queries.stride(), out.stride(), scale, add, queries.itemsize, queries.device
    )(source, queries, out)


def _side(itemsize: int) -> int:
    """Of a tile of the band. This and the other sizes below were measured on an H100."""
    return 128 // itemsize


def _block_dim(head_dim: int, itemsize: int) -> int:
    return min(256 // itemsize, max(16, next_power_of_2(head_dim)))


@remember
def _prepare_into_band(
    band: Band,
    kv_heads: int,
    head_dim: int,
    query_strides: tuple[int, ...],
    key_strides: tuple[int, ...],
    scale: float,
    itemsize: int,
    device: torch.device,
) -> Launch:
    side, span = _side(itemsize), 1024
    return Launch(
        into_band_kernel, (band.planes, ceil_div(band.end, span), ceil_div(band.rows, side)),
        query_strides=query_strides, key_strides=key_strides, scale=scale, **band.arguments,
        GROUP=band.heads // kv_heads, HEAD_DIM=head_dim, BLOCK_ROWS=side, BLOCK_COLS=side,
        BLOCK_DIM=32 if head_dim % 64 else 64, SPAN=span,
        num_stages=min(3, 1024 // (head_dim * itemsize)), **early_launch(device),
    )  # fmt: skip


@remember
def _prepare_over_keys(
    band: Band,
    kv_heads: int,
    head_dim: int,
    key_strides: tuple[int, ...],
    out_strides: tuple[int, ...],
    scale: float,
    add: bool,
    itemsize: int,
    device: torch.device,
) -> Launch:
    rows, cols, dims = _side(itemsize), _side(itemsize), _block_dim(head_dim, itemsize)
    if itemsize == 2 and band.rows <= 16 and band.planes < processor_count(device):
        rows, cols, dims = 16, 256, 32  # decoding: more programs, and fewer steps for each
    return Launch(
        over_keys_kernel, (band.planes, ceil_div(head_dim, dims), ceil_div(band.rows, rows)),
        key_strides=key_strides, out_strides=out_strides, scale=scale, **band.arguments,
        GROUP=band.heads // kv_heads, HEAD_DIM=head_dim, ADD=add, BLOCK_ROWS=rows, BLOCK_COLS=cols,
        BLOCK_DIM=dims, num_stages=4, **early_launch(device),
    )  # fmt: skip


@remember
def _prepare_over_queries(
    band: Band,
    head_dim: int,
    query_strides: tuple[int, ...],
    out_strides: tuple[int, ...],
    scale: float,
    add: bool,
    itemsize: int,
    device: torch.device,
) -> Launch:
    side, dims = _side(itemsize), _block_dim(head_dim, itemsize)
    return Launch(
        over_queries_kernel, (band.planes, ceil_div(head_dim, dims), ceil_div(band.end, side)),
        query_strides=query_strides, out_strides=out_strides, scale=scale, **band.arguments,
        HEAD_DIM=head_dim, ADD=add, BLOCK_ROWS=side, BLOCK_COLS=side, BLOCK_DIM=dims,
        num_stages=4, **early_launch(device),
    )  # fmt: skip
