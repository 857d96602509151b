"""Storing a state: as the output, with sinks and the LSE, or as a split's partial.

Here and in the modules beside it, the caller passes `rows` [n] and `dims` [1, channels], so that the same
code serves Triton, and any layout in Gluon.
"""

import triton
import triton.language as tl

from kcli.kernels.common.fp8 import load_scale
from kcli.kernels.common.softmax import LN_2, LOG2_E, SoftmaxState, softmax_finish, softmax_step
from kcli.kernels.paged.prefill.call import Call, filled
from kcli.kernels.paged.prefill.item import Item, Queries, queries_at, row_pointers
from kcli.kernels.paged.prefill.workspace import is_chained, partial_at


@triton.jit
def empty_state_at(rows: tl.tensor, dims: tl.tensor) -> SoftmaxState:
    """`empty_state`, in the layouts of these indices."""
    return SoftmaxState(filled(rows[:, None] + dims, 0.0), filled(rows, float("-inf")), filled(rows, 0.0))


@triton.jit
def normalised(state: SoftmaxState) -> SoftmaxState:
    """The same state with a sum of 1: the output, and the LSE as its max. Doing it twice changes no bit."""
    normaliser, lse = softmax_finish(state.row_max, state.row_sum, BASE_2=True)
    return SoftmaxState(state.acc * normaliser[:, None], lse, filled(lse.to(tl.int32, bitcast=True), 1.0))


@triton.jit
def finish(state: SoftmaxState, queries: Queries, call: Call, SIZES: tl.constexpr) -> tl.tensor:
    """Stores the LSE, and returns the output."""
    if SIZES.segment_tiles:  # round it as if it had been through a partial
        state = normalised(state)
    acc, row_max, row_sum = state
    head, factor = queries.head.to(tl.int64), call.factors.v_scale
    if call.pointers.v_scale is not None:
        factor *= load_scale(call.pointers.v_scale)
    if call.pointers.sinks is not None:
        sinks = tl.load(call.pointers.sinks + head * call.strides.sinks).to(tl.float32) * LOG2_E
        _, rescale, row_max, row_sum = softmax_step(sinks[:, None], row_max, row_sum, BASE_2=True)
        factor *= rescale
    normaliser, lse = softmax_finish(row_max, row_sum, BASE_2=True)
    if call.pointers.lse is not None:
        tl.store(call.pointers.lse + head * call.tokens + queries.token, lse * LN_2, queries.exists)
    return acc * (normaliser * factor)[:, None]


@triton.jit
def store_rows(out: tl.tensor, queries: Queries, dims: tl.tensor, call: Call, SIZES: tl.constexpr) -> None:
    pointers = row_pointers(call.pointers.out, call.strides.out, queries.token, queries.head, dims)
    tl.store(pointers, out, queries.exists[:, None] & (dims < SIZES.v_head_dim))


@triton.jit
def store_output(
    state: SoftmaxState, rows: tl.tensor, dims: tl.tensor, call: Call, item: Item, SIZES: tl.constexpr
) -> None:
    queries = queries_at(rows, item, SIZES)
    store_rows(finish(state, queries, call, SIZES), queries, dims, call, SIZES)


@triton.jit
def store_partial(
    state: SoftmaxState,
    rows: tl.tensor,
    dims: tl.tensor,
    call: Call,
    item: Item,
    SIZES: tl.constexpr,
    split: tl.tensor = None,
) -> None:
    """As the item's own split, unless another is given."""
    if split is None:
        split = item.split
        if SIZES.segment_tiles:
            split = tl.where(is_chained(item.first_slot), tl.minimum(split, 1), split)
    output, lse, _ = normalised(state)
    output_ptrs, lse_ptrs = partial_at(call, item.first_slot + split, rows, SIZES)
    exists = rows < item.end_row - item.first_row
    tl.store(output_ptrs[:, None] + dims, output, exists[:, None])
    tl.store(lse_ptrs, lse, exists)


@triton.jit
def store_state(
    state: SoftmaxState, rows: tl.tensor, dims: tl.tensor, call: Call, item: Item, SIZES: tl.constexpr
) -> None:
    if item.splits > 1:
        store_partial(state, rows, dims, call, item, SIZES)
    else:
        store_output(state, rows, dims, call, item, SIZES)


@triton.jit
def clear_padding(
    first_token: tl.tensor,
    end_token: tl.tensor,
    rows: tl.tensor,
    dims: tl.tensor,
    call: Call,
    SIZES: tl.constexpr,
) -> None:
    """This CTA's share of zeros and −inf for the tokens outside that range, which belong to no sequence."""
    HEADS: tl.constexpr = SIZES.kv_heads * SIZES.group
    ROWS: tl.constexpr = rows.shape[0]
    end = (call.tokens - (end_token - first_token)) * HEADS
    for first in tl.range(tl.program_id(0) * ROWS, end, tl.num_programs(0) * ROWS, num_stages=1):
        token, head = (first + rows) // HEADS, (first + rows) % HEADS
        token += tl.where(token < first_token, 0, end_token - first_token)
        exists = first + rows < end
        store_rows(0.0, Queries(token, head, token, exists), dims, call, SIZES)
        if call.pointers.lse is not None:
            lse_ptrs = call.pointers.lse + head.to(tl.int64) * call.tokens + token
            tl.store(lse_ptrs, filled(rows, float("-inf")), exists)
