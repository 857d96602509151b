"""The workspace: the scheduler's counters, and a slot for each split's partial state.

It is uninitialised memory, so calls share nothing and need no memset. A counter is open if its high bits hold
a tag. Whoever uses one first opens it, and the last user closes it, so nobody ever waits for another CTA.
"""

import functools
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.paged.prefill.call import Call, Sizes

MAX_COUNT = 1 << 24
_COUNT_MASK = tl.constexpr(MAX_COUNT - 1)
_TAG = tl.constexpr(-0x0009_C3A5_7E << 24)  # as fp32 or fp64, a NaN that no arithmetic gives

_RELAXED = tl.constexpr("relaxed")

SLOTS_PER_CTA = tl.constexpr(3)
_CHAIN_SLOTS = tl.constexpr(2)  # the segments so far, and the next
# A batch-invariant call has those for each of the two queues, and then each CTA's chain.
_INVARIANT_SLOTS_PER_CTA = tl.constexpr(2 * SLOTS_PER_CTA.value + _CHAIN_SLOTS.value)
SCHEDULER_COUNTERS = tl.constexpr(4)
_MAX_PARTS = tl.constexpr(2)  # a slot has a counter for each part of its rows


def workspace_allocator(ctas: int, sizes: Sizes, device: torch.device) -> Callable[[], Tensor]:
    a_slot = 2 * _MAX_PARTS.value + sizes.block_m * (sizes.block_dv + 1)
    slots = _INVARIANT_SLOTS_PER_CTA if sizes.segment_tiles else SLOTS_PER_CTA
    floats = 2 * SCHEDULER_COUNTERS.value + ctas * slots.value * a_slot
    return functools.partial(torch.empty, floats, dtype=torch.float32, device=device)


@triton.jit
def slot_count(SIZES: tl.constexpr) -> tl.tensor:
    return tl.num_programs(0) * (_INVARIANT_SLOTS_PER_CTA if SIZES.segment_tiles else SLOTS_PER_CTA)


@triton.jit
def queue_slots() -> tl.tensor:
    """How many each queue has in a batch-invariant call."""
    return tl.num_programs(0) * SLOTS_PER_CTA


@triton.jit
def chain_slot() -> tl.tensor:
    """The first of this CTA's own."""
    return 2 * queue_slots() + _CHAIN_SLOTS * tl.program_id(0)


@triton.jit
def is_chained(slot: tl.tensor) -> tl.tensor:
    return slot >= 2 * queue_slots()


@triton.jit
def counter_at(call: Call, index: tl.tensor) -> tl.tensor:
    return call.pointers.workspace.to(tl.pointer_type(tl.int64)) + index


@triton.jit
def slot_counter(call: Call, slot: tl.tensor, part: tl.tensor) -> tl.tensor:
    return counter_at(call, SCHEDULER_COUNTERS + slot * _MAX_PARTS + part)


@triton.jit
def partial_at(call: Call, slot: tl.tensor, rows: tl.tensor, SIZES: tl.constexpr) -> tl.tuple:
    """Pointers to the first channel of these rows' outputs, and to their LSEs."""
    outputs_ptr = call.pointers.workspace + 2 * SCHEDULER_COUNTERS + 2 * _MAX_PARTS * slot_count(SIZES)
    lses_ptr = outputs_ptr + slot_count(SIZES) * (SIZES.block_m * SIZES.block_dv)
    rows += slot * SIZES.block_m
    return outputs_ptr + rows * SIZES.block_dv, lses_ptr + rows


@triton.jit
def open_counter(counter_ptr: tl.tensor) -> None:
    """At 0, unless it is open already."""
    seen = tl.cast(0, tl.int64)
    while seen - (seen & _COUNT_MASK) != _TAG:
        found = tl.atomic_cas(counter_ptr, seen, tl.cast(_TAG, tl.int64), sem="relaxed")
        seen = tl.where(found == seen, _TAG, found)


@triton.jit
def increment(counter_ptr: tl.tensor, SEMANTICS: tl.constexpr = _RELAXED) -> tl.tensor:
    """Returns the count before."""
    return (tl.atomic_add(counter_ptr, 1, sem=SEMANTICS) & _COUNT_MASK).to(tl.int32)


@triton.jit
def close_counter(counter_ptr: tl.tensor) -> None:
    tl.store(counter_ptr, 0)
