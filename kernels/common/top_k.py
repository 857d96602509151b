"""Radix select for top-k: the k smallest keys exactly, without sorting or atomics. Ties go to the first.

One CTA finds the threshold two bits a pass, by counting the keys below three candidates. The keys stay in
cache between passes. Any values give exactly k, NaN included.
"""

import triton
import triton.language as tl

NO_KEY = tl.constexpr(0x7FFFFFFF)


@triton.jit
def radix_key(x: tl.tensor) -> tl.tensor:
    """int32 keys that sort like these fp32 numbers. The two zeros tie, and NaN comes last."""
    magnitude = x.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    return tl.where(x == x, tl.where(x < 0, -magnitude, magnitude), NO_KEY - 1)


@triton.jit
def radix_select(keys_ptr: tl.tensor, count: tl.tensor, k: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """The threshold, and the number of ties. The top k are the keys below it, and that many equal to it."""
    threshold = tl.full([], -(1 << 31), tl.int64)
    step = tl.full([], 1 << 30, tl.int64)
    missing = k
    while (step > 0) & (missing > 0):
        none = tl.zeros([TILE], tl.int32)
        counts = (none, none, none)
        for first in tl.range(0, count, TILE, loop_unroll_factor=2):
            offsets = first + tl.arange(0, TILE)
            keys = tl.load(keys_ptr + offsets, offsets < count, NO_KEY)
            counts = (
                counts[0] + (keys < (threshold + step).to(tl.int32)),
                counts[1] + (keys < (threshold + 2 * step).to(tl.int32)),
                counts[2] + (keys < (threshold + 3 * step).to(tl.int32)),
            )
        for candidate in tl.static_range(3):
            below = tl.sum(counts[candidate])
            threshold += tl.where(below <= k, step, 0)
            missing = tl.where(below <= k, k - below, missing)
        step >>= 2
    return threshold.to(tl.int32), missing


@triton.jit
def select(keys: tl.tensor, threshold: tl.tensor, ties: tl.tensor) -> tl.tuple:
    """Which keys of the next tile are in the top k, and how many ties are left for later tiles."""
    chosen = keys < threshold
    if ties > 0:
        tied = (keys == threshold).to(tl.int32)
        chosen |= (tied != 0) & (tl.cumsum(tied) <= ties)
        ties -= tl.sum(tied)
    return chosen, ties


@triton.jit
def compact_offsets(chosen: tl.tensor, taken: tl.tensor) -> tl.tuple:
    """Stream compaction: each chosen element's output offset after `taken` earlier ones, and the total."""
    ones = chosen.to(tl.int32)
    return taken + tl.cumsum(ones) - ones, taken + tl.sum(ones)
