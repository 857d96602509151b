"""Exact selection of the smallest keys, without sorting or atomics: ties go to the earliest.

One program settles a limit two bits at a time, by counting the keys below three trials, until just enough
are. The keys stay in cache from step to step. Any values give exactly the number asked for, NaN included.
"""

import triton
import triton.language as tl

NO_KEY = tl.constexpr(0x7FFFFFFF)


@triton.jit
def as_key(x: tl.tensor) -> tl.tensor:
    """Integers in the order of these fp32 numbers. The two zeros tie, and NaN comes last."""
    magnitude = x.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    return tl.where(x == x, tl.where(x < 0, -magnitude, magnitude), NO_KEY - 1)


@triton.jit
def find_limit(keys_ptr: tl.tensor, count: tl.tensor, wanted: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """The wanted keys are those below the limit, and the returned number of those equal to it."""
    limit = tl.full([], -(1 << 31), tl.int64)
    step = tl.full([], 1 << 30, tl.int64)
    missing = wanted
    while (step > 0) & (missing > 0):
        none = tl.zeros([TILE], tl.int32)
        counts = (none, none, none)
        for first in tl.range(0, count, TILE, loop_unroll_factor=2):
            places = first + tl.arange(0, TILE)
            keys = tl.load(keys_ptr + places, places < count, NO_KEY)
            counts = (
                counts[0] + (keys < (limit + step).to(tl.int32)),
                counts[1] + (keys < (limit + 2 * step).to(tl.int32)),
                counts[2] + (keys < (limit + 3 * step).to(tl.int32)),
            )
        for trial in tl.static_range(3):
            below = tl.sum(counts[trial])
            limit += tl.where(below <= wanted, step, 0)
            missing = tl.where(below <= wanted, wanted - below, missing)
        step >>= 2
    return limit.to(tl.int32), missing


@triton.jit
def choose(keys: tl.tensor, limit: tl.tensor, ties: tl.tensor) -> tl.tuple:
    """Which of the next tile of keys are wanted, and how many ties are left for later tiles."""
    chosen = keys < limit
    if ties > 0:
        tied = (keys == limit).to(tl.int32)
        chosen |= (tied != 0) & (tl.cumsum(tied) <= ties)
        ties -= tl.sum(tied)
    return chosen, ties


@triton.jit
def next_places(chosen: tl.tensor, taken: tl.tensor) -> tl.tuple:
    """How many were chosen before each element, counting `taken` in earlier tiles, and the new total."""
    ones = chosen.to(tl.int32)
    return taken + tl.cumsum(ones) - ones, taken + tl.sum(ones)
