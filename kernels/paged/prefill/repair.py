"""The slow, exact path for an item whose sums are not finite.

An MMA cannot hide a value from only some rows, since 0 · NaN is NaN. So a NaN or an infinity in V spoils the
whole block, also the queries that do not see it. Such a block is computed again, one key at a time.
"""

import triton
import triton.language as tl

from kcli.kernels.common.numerics import all_finite
from kcli.kernels.common.softmax import SoftmaxState, softmax_step
from kcli.kernels.paged.gather import in_cache, load_page_ids, upcast
from kcli.kernels.paged.prefill.call import Call, OuterStrides
from kcli.kernels.paged.prefill.combine import part_rows
from kcli.kernels.paged.prefill.epilogue import empty_state_at, store_state
from kcli.kernels.paged.prefill.item import (
    Item,
    Queries,
    head_offset,
    mask_row,
    q_pointers,
    queries_at,
    table_of,
)
from kcli.kernels.paged.prefill.scores import deferred_scale, is_visible, scoring_of, to_scores


@triton.jit
def needs_repair(state: SoftmaxState, queries: Queries, dims: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """A row with a NaN among its own scores stays NaN, so a model that has diverged is not also slow."""
    acc = state.acc
    if SIZES.v_head_dim != SIZES.block_dv:
        acc = tl.where(dims < SIZES.v_head_dim, acc, 0.0)
    return not all_finite(tl.where(queries.exists & (state.row_sum == state.row_sum), tl.sum(acc, 1), 0.0))


@triton.jit
def _load_key(
    cache_ptr: tl.tensor,
    STRIDES: tl.constexpr,
    outer: OuterStrides,
    page: tl.tensor,
    key: tl.tensor,
    item: Item,
    dims: tl.tensor,
    HEAD_DIM: tl.constexpr,
    SIZES: tl.constexpr,
) -> tl.tensor:
    cache_ptr += page.to(tl.int64) * (STRIDES.page if outer.page is None else outer.page)
    cache_ptr += head_offset(item, STRIDES, outer)
    cache_ptr += tl.cast(key % SIZES.page_size, tl.int64) * STRIDES.slot
    stored = tl.load(cache_ptr + dims.to(tl.int64) * STRIDES.dim, dims < HEAD_DIM, 0)
    return upcast(stored, tl.float32, SIZES.fp8, SIZES.has_fp8_cast).to(tl.float32)


@triton.jit
def repair(
    call: Call,
    item: Item,
    part: tl.tensor,
    offsets: tl.tensor,
    dims: tl.tensor,
    v_dims: tl.tensor,
    SIZES: tl.constexpr,
) -> None:
    """Stores the part's state, in steps of `offsets` rows."""
    first_row, end_row = part_rows(item, part, SIZES)
    first_key = tl.maximum(item.first_key, item.first_tile * SIZES.block_n)
    end_key = tl.minimum(item.end_key, (item.first_tile + item.tiles) * SIZES.block_n)
    table = table_of(call, item)
    for first in tl.range(first_row, end_row, offsets.shape[0], num_stages=1):
        rows = first + offsets
        queries = queries_at(rows, item, SIZES)
        pointers, mask = q_pointers(call, queries, dims, SIZES)
        q, scoring = tl.load(pointers, mask, 0.0).to(tl.float32), scoring_of(call, item, queries, 1.0, SIZES)
        acc, row_max, row_sum = empty_state_at(rows, v_dims)
        for key in tl.range(first_key, end_key, num_stages=1):
            page = load_page_ids(table, key, None, SIZES.page_size)
            if call.pointers.mask is not None:
                is_shown = tl.load(mask_row(call, item) + tl.cast(key, tl.int64) * call.strides.mask_key) != 0
                page = tl.where(is_shown, page, -1)
            if in_cache(page, table.pages):
                k = _load_key(
                    call.pointers.k,
                    SIZES.k_strides,
                    call.strides.k,
                    page,
                    key,
                    item,
                    dims,
                    SIZES.head_dim,
                    SIZES,
                )
                v = _load_key(
                    call.pointers.v,
                    SIZES.v_strides,
                    call.strides.v,
                    page,
                    key,
                    item,
                    v_dims,
                    SIZES.v_head_dim,
                    SIZES,
                )
                visible = is_visible(key, rows[:, None] * 0, call, scoring)
                scores = to_scores(tl.sum(q * k, 1)[:, None], key, 0, call, scoring, SIZES)
                scores = tl.where(visible, scores, float("-inf"))
                weights, rescale, row_max, row_sum = softmax_step(
                    scores, row_max, row_sum, True, deferred_scale(call, scoring, SIZES)
                )
                acc = acc * rescale[:, None] + tl.where(visible, weights * v, 0.0)
        store_state(SoftmaxState(acc, row_max, row_sum), rows, v_dims, call, item, SIZES)
