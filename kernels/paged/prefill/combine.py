"""The split-KV combine. The last split to arrive merges all partials in order, so the bits never vary.

Each part of an item's rows has a counter of its own.
"""

import triton
import triton.language as tl

from kcli.kernels.common.softmax import SoftmaxState, finite_max
from kcli.kernels.paged.prefill.call import Call
from kcli.kernels.paged.prefill.epilogue import empty_state, store_output
from kcli.kernels.paged.prefill.item import Item
from kcli.kernels.paged.prefill.workspace import (
    close_counter,
    increment,
    open_counter,
    partial_at,
    slot_counter,
)


@triton.jit
def expect_splits(call: Call, item: Item, part: tl.tensor) -> None:
    """Before `arrives_last`, and best while the item's first loads are in flight."""
    if item.splits > 1:
        open_counter(slot_counter(call, item.first_slot, part))


@triton.jit
def arrives_last(call: Call, item: Item, part: tl.tensor) -> tl.tensor:
    """After `store_partial`."""
    counter_ptr = slot_counter(call, item.first_slot, part)
    tl.debug_barrier()  # one thread's atomic releases all threads' stores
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
    for first in tl.range(first_row, end_row, offsets.shape[0], num_stages=1):
        rows = first + offsets
        acc, row_max, row_sum = empty_state(rows, dims)
        for first_split in tl.range(0, item.splits, SPLITS, num_stages=1):
            output_ptrs, lse_ptrs = partial_at(call, item.first_slot + first_split, rows, SIZES)
            outputs: tl.tuple = ()
            lses: tl.tuple = ()
            new_max = row_max
            for step in tl.static_range(SPLITS):
                exists = rows < tl.where(first_split + step < item.splits, end_row, 0)
                pointers = output_ptrs[:, None] + dims + step * SIZES.block_m * SIZES.block_d
                outputs += (tl.load(pointers, exists[:, None], 0.0, cache_modifier=".cg"),)
                lses += (
                    tl.load(lse_ptrs + step * SIZES.block_m, exists, float("-inf"), cache_modifier=".cg"),
                )
                new_max = tl.maximum(new_max, lses[step])
            shift = finite_max(new_max)
            rescale = tl.exp2(row_max - shift)
            row_max, row_sum, acc = new_max, row_sum * rescale, acc * rescale[:, None]
            for step in tl.static_range(SPLITS):
                weights = tl.exp2(lses[step] - shift)
                row_sum, acc = row_sum + weights, acc + weights[:, None] * outputs[step]
        store_output(SoftmaxState(acc, row_max, row_sum), rows, dims, call, item, SIZES)
