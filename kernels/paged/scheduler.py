"""A Stream-K scheduler that runs on the device.

The KV tiles of all sequences are numbered consecutively, and each CTA along grid axis 1 takes an
equal range of them. Every CTA sums the lengths itself, which is quicker than a planning kernel.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from kcli.kernels.runtime.integers import ceil_div

MAX_LENGTH = tl.constexpr(1 << 30)
_MIN_TILES = tl.constexpr(2)  # for a CTA: a shorter split takes longer to combine than to compute


class KeyRange(NamedTuple):
    """The keys of a sequence that at least one of its queries sees."""

    length: tl.tensor  # of the whole sequence, clamped
    first: tl.tensor
    end: tl.tensor
    tiles: tl.tensor  # at least 1, so that some CTA writes an empty sequence's zeros


class Schedule(NamedTuple):
    tiles: tl.tensor  # of all sequences
    ctas: tl.tensor  # that get any


def stream_k_grid(query_blocks: int, ctas: int, batch: int, block_batch: int) -> tuple[int, int, int]:
    """The blocks of queries, the CTAs that divide each one's tiles, and the parts of a very large batch."""
    return query_blocks, max(1, ctas // max(query_blocks, 1)), ceil_div(batch, block_batch)


@triton.jit
def visible_keys(
    length: tl.tensor,
    capacity: tl.tensor,
    window: tl.tensor,
    BLOCK_N: tl.constexpr,
    first_key: tl.tensor = None,
) -> KeyRange:
    """The block table holds `capacity` keys. Only the last `window` are seen, and none before `first_key`."""
    length = tl.minimum(tl.maximum(length, 0), MAX_LENGTH).to(tl.int32)
    end = tl.minimum(length, capacity)
    first = end * 0 if window is None else tl.minimum(tl.maximum(length - window, 0), end)
    if first_key is not None:
        first = tl.minimum(tl.maximum(first, first_key), end).to(tl.int32)
    return KeyRange(length, first, end, tl.maximum(tl.cdiv(end, BLOCK_N) - first // BLOCK_N, 1))


@triton.jit
def stream_k(tile_counts: tl.tensor) -> Schedule:
    """From each sequence's number of tiles."""
    tiles = tl.sum(tile_counts)
    # The second bound keeps ctas · tiles within 32 bits, since a 64-bit division is slow.
    useful = tl.minimum(tiles / _MIN_TILES, 2.0**31 / tiles)
    return Schedule(tiles, tl.minimum(tl.maximum((useful + 0.5).to(tl.int32), 1), tl.num_programs(1)))


@triton.jit
def first_tile_of(cta: tl.tensor, schedule: Schedule) -> tl.tensor:
    scaled = tl.minimum(cta, schedule.ctas).to(tl.uint32) * schedule.tiles.to(tl.uint32)
    return (scaled // schedule.ctas.to(tl.uint32)).to(tl.int32)


@triton.jit
def cta_of(tile: tl.tensor, schedule: Schedule) -> tl.tensor:
    scaled = (tile + 1).to(tl.uint32) * schedule.ctas.to(tl.uint32) - 1
    return (scaled // schedule.tiles.to(tl.uint32)).to(tl.int32)


@triton.jit
def sequence_of(tile: tl.tensor, tile_counts: tl.tensor) -> tl.tuple:
    """The sequence that holds this tile, and that sequence's first tile."""
    ends = tl.cumsum(tile_counts)
    return tl.sum((ends <= tile).to(tl.int32)), tl.max(tl.where(ends <= tile, ends, 0))
