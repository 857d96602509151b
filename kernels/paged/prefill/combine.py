"""The split-KV combine. The last split to arrive merges all partials in order, so the bits never vary.

Each part of an item's rows has a counter of its own.
"""

import triton
import triton.language as tl

from kcli.kernels.common.softmax import merge_partials
from kcli.kernels.paged.prefill.call import Call
from kcli.kernels.paged.prefill.epilogue import empty_state_at, normalised, store_output, store_partial
from kcli.kernels.paged.prefill.item import Item
from kcli.kernels.paged.prefill.workspace import (
    close_counter,
    increment,
    is_chained,
    open_counter,
    partial_at,
    slot_counter,
)


@triton.jit
def _is_shared(item: Item, SIZES: tl.constexpr) -> tl.tensor:
    """Among several CTAs."""
    return (item.splits > 1) & ~is_chained(item.first_slot) if SIZES.segment_tiles else item.splits > 1


@triton.jit
def expect_splits(call: Call, item: Item, part: tl.tensor, SIZES: tl.constexpr) -> None:
    """Before `arrives_last`, and best while the item's first loads are in flight."""
    if _is_shared(item, SIZES):
        open_counter(slot_counter(call, item.first_slot, part))


@triton.jit
def arrives_last(call: Call, item: Item, part: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """After `store_partial`. In a chain, each segment but the first is combined with those before it."""
    counter_ptr = slot_counter(call, item.first_slot, part)
    tl.debug_barrier()  # one thread's atomic releases all threads' stores
    is_last = item.split > 0
    if SIZES.segment_tiles == 0 or _is_shared(item, SIZES):
        is_last = increment(counter_ptr, tl.constexpr("acq_rel")) == item.splits - 1
        if is_last:
            close_counter(counter_ptr)
    return is_last


@triton.jit
def part_rows(item: Item, part: tl.tensor, SIZES: tl.constexpr) -> tl.tuple:
    """The range of the part's rows that exist."""
    return part * SIZES.part_rows, tl.minimum((part + 1) * SIZES.part_rows, item.end_row - item.first_row)


@triton.jit
def combine(
    call: Call,
    item: Item,
    part: tl.tensor,
    offsets: tl.tensor,
    dims: tl.tensor,
    SPLITS: tl.constexpr,
    SIZES: tl.constexpr,
) -> None:
    """In steps of `offsets` rows. The loads of SPLITS partials are in flight together."""
    first_row, end_row = part_rows(item, part, SIZES)
    splits = tl.where(is_chained(item.first_slot), 2, item.splits) if SIZES.segment_tiles else item.splits
    for first in tl.range(first_row, end_row, offsets.shape[0], num_stages=1):
        rows = first + offsets
        state = empty_state_at(rows, dims)
        for first_split in tl.range(0, splits, SPLITS, num_stages=1):
            output_ptrs, lse_ptrs = partial_at(call, item.first_slot + first_split, rows, SIZES)
            outputs: tl.tuple = ()
            lses: tl.tuple = ()
            for step in tl.static_range(SPLITS):
                exists = rows < tl.where(first_split + step < splits, end_row, 0)
                pointers = output_ptrs[:, None] + dims + step * SIZES.block_m * SIZES.block_dv
                outputs += (tl.load(pointers, exists[:, None], 0.0, cache_modifier=".cg"),)
                lses += (
                    tl.load(lse_ptrs + step * SIZES.block_m, exists, float("-inf"), cache_modifier=".cg"),
                )
            if SIZES.segment_tiles:  # one at a time, as a chain must
                for step in tl.static_range(SPLITS):
                    state = normalised(merge_partials(state, (outputs[step],), (lses[step],)))
            else:
                state = merge_partials(state, outputs, lses)
        if SIZES.segment_tiles > 0 and is_chained(item.first_slot) & (item.split < item.splits - 1):
            tl.debug_barrier()  # other threads read the same LSEs
            store_partial(state, rows, dims, call, item, SIZES, 0)
        else:
            store_output(state, rows, dims, call, item, SIZES)
