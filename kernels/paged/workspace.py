"""The split-KV workspace: an arrival counter and two partial slots for each CTA.

Only a CTA's first and last sequences can be split, hence two slots. The workspace is uninitialised memory, so
calls share nothing and need no memset. Instead, a CTA opens its counter when it starts, by writing a 48-bit
tag, and every counter is closed before the launch ends. An arrival that finds no tag spins. It only ever
waits for an earlier CTA to start, so it cannot deadlock.
"""

import functools
import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

_TAG = tl.constexpr(-0x0009_C3A5_7E61)  # as fp32 or fp64, a NaN that no arithmetic gives
_COUNT_BITS = tl.constexpr(16)


def workspace_allocator(
    grid: tuple[int, ...], partial_rows: int, block_dv: int, device: torch.device
) -> Callable[[], Tensor | None]:
    if grid[1] == 1:  # nothing is split
        return lambda: None
    floats = math.prod(grid) * (4 + 2 * partial_rows * (block_dv + 1))
    return functools.partial(torch.empty, floats, dtype=torch.float32, device=device)


@triton.jit
def _linear_id(cta: tl.tensor) -> tl.tensor:
    """Of the CTA at this index of grid axis 1, and at the caller's indices of the other axes."""
    return (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * tl.num_programs(1) + cta


@triton.jit
def _counter(workspace_ptr: tl.tensor, cta: tl.tensor) -> tl.tensor:
    return workspace_ptr.to(tl.pointer_type(tl.int64)) + _linear_id(cta)


@triton.jit
def open_counter(workspace_ptr: tl.tensor, cta: tl.tensor) -> None:
    tl.atomic_xchg(_counter(workspace_ptr, cta), _TAG << _COUNT_BITS, sem="relaxed")


@triton.jit
def close_counter(workspace_ptr: tl.tensor, cta: tl.tensor) -> None:
    tl.atomic_xchg(_counter(workspace_ptr, cta), 0, sem="relaxed")


@triton.jit
def arrive(workspace_ptr: tl.tensor, cta: tl.tensor) -> tl.tensor:
    """Increment that CTA's counter, and return the new count."""
    tl.debug_barrier()  # one thread's atomic releases all threads' stores
    before = tl.atomic_add(_counter(workspace_ptr, cta), 1, sem="acq_rel")
    while before >> _COUNT_BITS != _TAG:
        before = tl.atomic_add(_counter(workspace_ptr, cta), 1, sem="acq_rel")
    return (before - (_TAG << _COUNT_BITS)).to(tl.int32) + 1


@triton.jit
def partial_at(
    workspace_ptr: tl.tensor, first_cta: tl.tensor, split: tl.tensor, SIZES: tl.constexpr
) -> tl.tuple:
    """Pointers to a split's output [partial_rows, block_dv] and LSE [partial_rows].

    Split 0 ends its CTA's range, and uses that CTA's second slot. Every later split uses its CTA's first.
    """
    ROWS: tl.constexpr = SIZES.partial_rows
    DIM: tl.constexpr = SIZES.block_dv
    ctas = (tl.num_programs(0) * tl.num_programs(1) * tl.num_programs(2)).to(tl.int64)
    base, slot = 2 * _linear_id(first_cta).to(tl.int64), tl.maximum(2 * split, 1)
    outputs_ptr = workspace_ptr.to(tl.pointer_type(tl.float32)) + 4 * ctas
    lses_ptr = outputs_ptr + 2 * ctas * (ROWS * DIM)
    return outputs_ptr + base * (ROWS * DIM) + slot * (ROWS * DIM), lses_ptr + base * ROWS + slot * ROWS
