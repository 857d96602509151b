"""Dealing the keys out evenly, on the device.

The sequences' tiles of keys are laid end to end, and each worker takes an equal run of that line. Every
program adds up the lengths for itself, which is quicker than waiting for one that plans for all.
"""

import triton
import triton.language as tl

MAX_LENGTH = tl.constexpr(1 << 30)
_LEAST_SHARE = tl.constexpr(2)  # tiles: a smaller piece takes longer to join than to compute


@triton.jit
def visible_keys(
    length: tl.tensor, capacity: tl.tensor, reach: tl.tensor, BLOCK_KEYS: tl.constexpr
) -> tl.tuple:
    """The length, the first key and the end of the keys that some query sees, and the tiles that hold them.

    The table holds `capacity` keys, and the queries' windows cover the last `reach`, unless that is None.
    An empty sequence counts one tile, so that some worker writes its zeros.
    """
    length = tl.minimum(tl.maximum(length, 0), MAX_LENGTH).to(tl.int32)
    end = tl.minimum(length, capacity)
    first = end * 0 if reach is None else tl.minimum(tl.maximum(length - reach, 0), end)
    return length, first, end, tl.maximum(tl.cdiv(end, BLOCK_KEYS) - first // BLOCK_KEYS, 1)


@triton.jit
def busy_workers(total: tl.tensor) -> tl.tensor:
    """How many workers get any of the tiles."""
    # The second bound keeps the products below within 32 bits: a wider division is slow.
    useful = tl.minimum(total / _LEAST_SHARE, 2.0**31 / total)
    return tl.minimum(tl.maximum((useful + 0.5).to(tl.int32), 1), tl.num_programs(1))


@triton.jit
def share_start(worker: tl.tensor, workers: tl.tensor, total: tl.tensor) -> tl.tensor:
    return (tl.minimum(worker, workers).to(tl.uint32) * total.to(tl.uint32) // workers.to(tl.uint32)).to(
        tl.int32
    )


@triton.jit
def worker_at(place: tl.tensor, workers: tl.tensor, total: tl.tensor) -> tl.tensor:
    return (((place + 1).to(tl.uint32) * workers.to(tl.uint32) - 1) // total.to(tl.uint32)).to(tl.int32)


@triton.jit
def sequence_at(place: tl.tensor, tiles: tl.tensor) -> tl.tuple:
    """The sequence that holds this place of the line, and the place where it starts."""
    ends = tl.cumsum(tiles)
    return tl.sum((ends <= place).to(tl.int32)), tl.max(tl.where(ends <= place, ends, 0))
