"""Paged attention in plain Triton, for any GPU, dtype and strides.

A persistent CTA takes work items from the scheduler. An item's rows are the query heads of one KV head over a
run of tokens, so each K and V tile is read once for all of them. Only the tiles at the edges are masked.
"""

import triton
import triton.language as tl

from kcli.kernels.common.dependent_launch import pdl_wait
from kcli.kernels.common.fp8 import as_fp16
from kcli.kernels.common.numerics import dot
from kcli.kernels.common.softmax import SoftmaxState, softmax_step
from kcli.kernels.paged.gather import apply_key_mask, first_invalid_key, gather_tile, locate_tile, upcast
from kcli.kernels.paged.prefill.call import UNSPECIALISED, Call, Factors, Pointers, Strides
from kcli.kernels.paged.prefill.combine import arrives_last, combine, expect_splits
from kcli.kernels.paged.prefill.epilogue import clear_padding, empty_state_at, store_state
from kcli.kernels.paged.prefill.item import (
    Item,
    head_offset,
    mask_row,
    q_pointers,
    queries_at,
    table_of,
    unmasked_tiles,
)
from kcli.kernels.paged.prefill.repair import needs_repair, repair
from kcli.kernels.paged.prefill.scheduler import for_each_item, leave
from kcli.kernels.paged.prefill.scores import Scoring, deferred_scale, is_visible, scoring_of, to_scores

_STEP_ROWS = tl.constexpr(16)


@triton.jit
def _attend_tile(
    state: SoftmaxState,
    q: tl.tensor,
    tile: tl.tensor,
    call: Call,
    item: Item,
    scoring: Scoring,
    MASKED: tl.constexpr,
    SIZES: tl.constexpr,
) -> SoftmaxState:
    dims, columns = tl.arange(0, SIZES.block_d).to(tl.int64)[None, :], tl.arange(0, SIZES.block_n)[None, :]
    v_dims = tl.arange(0, SIZES.block_dv).to(tl.int64)[None, :]
    STARTS_LATE: tl.constexpr = call.window_left is not None or call.pointers.first_keys is not None
    first_key = item.first_key if MASKED and STARTS_LATE else None
    end_key = item.end_key if MASKED else None
    slots = locate_tile(
        table_of(call, item), tile, first_key, end_key, SIZES.block_n, SIZES.page_size, SIZES.page_run
    )
    if call.pointers.mask is not None:
        keys = tile * SIZES.block_n + tl.arange(0, SIZES.block_n)
        slots = apply_key_mask(slots, keys, mask_row(call, item), call.strides.mask_key)
    k_ptrs = call.pointers.k + head_offset(item, SIZES.k_strides, call.strides.k) + dims * SIZES.k_strides.dim
    v_ptrs = (
        call.pointers.v + head_offset(item, SIZES.v_strides, call.strides.v) + v_dims * SIZES.v_strides.dim
    )
    k = gather_tile(k_ptrs, SIZES.k_strides, slots, dims < SIZES.head_dim, call.strides.k.page)
    v = gather_tile(v_ptrs, SIZES.v_strides, slots, v_dims < SIZES.v_head_dim, call.strides.v.page)

    products = dot(q, tl.trans(upcast(k, q.dtype, SIZES.fp8, SIZES.has_fp8_cast)), None)
    scores = to_scores(products, tile * SIZES.block_n, columns, call, scoring, SIZES)
    if MASKED:
        visible = is_visible(tile * SIZES.block_n, columns, call, scoring) & slots.is_valid[None, :]
        scores = tl.where(visible, scores, float("-inf"))
    weights, rescale, row_max, row_sum = softmax_step(
        scores, state.row_max, state.row_sum, True, deferred_scale(call, scoring, SIZES)
    )
    v = upcast(v, q.dtype, SIZES.fp8, SIZES.has_fp8_cast)
    return SoftmaxState(dot(weights.to(q.dtype), v, state.acc * rescale[:, None]), row_max, row_sum)


@triton.jit
def _attend(call: Call, item: Item, index: tl.tensor, context: None, SIZES: tl.constexpr) -> None:
    rows, dims = tl.arange(0, SIZES.block_m), tl.arange(0, SIZES.block_d)[None, :]
    v_dims = tl.arange(0, SIZES.block_dv)[None, :]
    queries = queries_at(rows, item, SIZES)
    pointers, mask = q_pointers(call, queries, dims, SIZES)
    q, q_unit = tl.load(pointers, mask, 0.0), 1.0
    if SIZES.fp8 is not None and q.dtype == tl.bfloat16:
        q, q_unit = as_fp16(q)
    scoring = scoring_of(call, item, queries, q_unit, SIZES)
    expect_splits(call, item, 0, SIZES)

    end_tile = item.first_tile + item.tiles
    first_unmasked, end_unmasked = unmasked_tiles(call, item, SIZES)
    first_unmasked = tl.minimum(tl.maximum(first_unmasked, item.first_tile), end_tile)
    end_key = tl.minimum(end_unmasked, end_tile) * SIZES.block_n
    end_key = first_invalid_key(
        table_of(call, item), first_unmasked * SIZES.block_n, end_key, SIZES.page_size
    )
    # A second loop would also put the tiles in an order that depends on the block.
    MASKS_ALL: tl.constexpr = call.pointers.mask is not None or SIZES.segment_tiles > 0
    unmasked = 0 if MASKS_ALL else tl.maximum(end_key // SIZES.block_n - first_unmasked, 0)

    state = empty_state_at(rows, v_dims)
    # Both count from 0. From another start, Triton 3.9 forgets the rows' alignment, and narrows the loads.
    for step in range(unmasked):
        state = _attend_tile(state, q, first_unmasked + step, call, item, scoring, False, SIZES)
    for step in range(item.tiles - unmasked):
        tile = item.first_tile + step
        tile += tl.where(tile < first_unmasked, 0, unmasked)
        state = _attend_tile(state, q, tile, call, item, scoring, True, SIZES)

    if needs_repair(state, queries, v_dims, SIZES):
        repair(call, item, 0, tl.arange(0, _STEP_ROWS), dims, v_dims, SIZES)
    else:
        store_state(state, rows, v_dims, call, item, SIZES)
    if item.splits > 1:  # noqa: SIM102 - Triton's `and` does not short-circuit
        if arrives_last(call, item, 0, SIZES):
            SPLITS: tl.constexpr = min(4, 1024 // SIZES.block_dv)
            combine(call, item, 0, tl.arange(0, _STEP_ROWS), v_dims, SPLITS, SIZES)


@triton.jit(do_not_specialize=UNSPECIALISED)
def prefill_kernel(
    pointers: Pointers,
    tokens: tl.tensor,
    batch: tl.tensor,
    pages: tl.tensor,
    capacity: tl.tensor,
    window_left: tl.tensor,
    stride_table_batch: tl.tensor,
    stride_mask_batch: tl.tensor,
    strides: Strides,
    factors: Factors,
    SIZES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    call = Call(
        pointers,
        strides,
        factors,
        tokens,
        batch,
        pages,
        capacity,
        window_left,
        stride_table_batch,
        stride_mask_batch,
    )
    pdl_wait(PDL)
    _, first_token, end_token = for_each_item(call, tl.arange(0, SIZES.block_batch), _attend, None, SIZES)
    leave(call)
    clear_padding(
        first_token, end_token, tl.arange(0, _STEP_ROWS), tl.arange(0, SIZES.block_dv)[None, :], call, SIZES
    )
