"""Bands of query rows, and how a band of an L × L matrix lies in memory.

A row of the result depends on only a few earlier queries. So the matrices between q·kᵀ and the product with v
exist for one band at a time, in buffers that the next band uses again.

A buffer holds a plane for each sequence and head. A plane holds the band's rows one after another, each only
as far as `row_end`: just past the diagonal, with zeros beyond it. So every row is aligned for wide loads at
any L, and a whole matrix takes half of L × L. Rows are numbered by their queries' positions among the keys.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from kcli.kernels.runtime.device import INTERPRETING, ceil_div
from kcli.kernels.runtime.launch import remember

_GRAIN_BITS = tl.constexpr(6)
GRAIN = tl.constexpr(1 << _GRAIN_BITS.value)  # rows start and end at multiples of this many columns

# Short bands would spend their time on the keys and on their gradients, which every band reads in full.
LEAST_ROWS = 64 if INTERPRETING else 384
WORKSPACE_BYTES = 1 << 20 if INTERPRETING else 480 << 20  # of all buffers, unless the least rows need more

BAND_ARGUMENTS = ["origin", "first", "end"]  # for `do_not_specialize`


class Band(NamedTuple):
    """Rows first … end − 1 of some sequences, in buffers that start at row `origin`."""

    sequences: int
    heads: int
    origin: int
    first: int
    end: int

    @property
    def planes(self) -> int:
        return self.sequences * self.heads

    @property
    def rows(self) -> int:
        return self.end - self.first

    @property
    def size(self) -> int:
        """Elements in one buffer."""
        return self.planes * int(row_start.fn(tl.constexpr(self.end), tl.constexpr(self.origin)))

    @property
    def arguments(self) -> dict[str, int]:
        return {"origin": self.origin, "first": self.first, "end": self.end, "HEADS": self.heads}

    def with_earlier(self, rows: int) -> "Band":
        return self._replace(first=max(self.origin, self.first - rows))


class Plan(NamedTuple):
    groups: list[tuple[slice, list[Band]]]  # sequences that go together, and their bands
    buffer_size: int
    largest: Band  # has as many sequences, rows and columns as any


@remember
def plan_bands(batch: int, heads: int, queries: int, keys: int, context: int, element_bytes: int) -> Plan:
    """Whole sequences, as many as fit, or else bands of one. An element takes `element_bytes` in all buffers.

    Each band's buffers also hold the `context` rows before it.
    """
    room, first_query = WORKSPACE_BYTES // element_bytes, keys - queries
    whole = Band(1, heads, first_query, first_query, keys)
    if whole.size <= room or queries <= LEAST_ROWS:
        most = max(1, room // whole.size)
        step = ceil_div(batch, ceil_div(batch, most))  # even groups
        groups = [
            (slice(start, start + step), [whole._replace(sequences=min(step, batch - start))])
            for start in range(0, batch, step)
        ]
        largest = whole._replace(sequences=step)
        return Plan(groups, largest.size, largest)

    bands, end = [], keys
    while end > first_query:
        rows = max(1, room // (heads * (end + 2 * GRAIN.value)) // LEAST_ROWS) * LEAST_ROWS
        first = max(first_query, end - rows)
        bands.append(Band(1, heads, max(first_query, first - context), first, end))
        end = first
    tallest = max(band.end - band.origin for band in bands)
    return Plan(
        [(slice(sequence, sequence + 1), bands) for sequence in range(batch)],
        max(band.size for band in bands),
        Band(1, heads, keys - tallest, keys - tallest, keys),
    )


@triton.jit
def row_end(row: tl.tensor) -> tl.tensor:
    return ((row >> _GRAIN_BITS) + 1) * GRAIN


@triton.jit
def zero_unless(condition: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Not `tl.where`: from Triton 3.8 it forgets that x is aligned, and loads that x masks turn narrow."""
    return condition.to(tl.int32) * x


@triton.jit
def row_start(row: tl.tensor, origin: tl.tensor) -> tl.tensor:
    """In a plane: the sum of `row_end` from the origin up to the row. Its two terms may wrap around."""
    steps, origin_steps = row >> _GRAIN_BITS, origin >> _GRAIN_BITS
    grains = (steps + 1) * (row - steps * (GRAIN // 2))
    return (grains - (origin_steps + 1) * (origin - origin_steps * (GRAIN // 2))) * GRAIN


@triton.jit
def plane_start(plane: tl.tensor, origin: tl.tensor, end: tl.tensor) -> tl.tensor:
    """In a buffer. A plane is sequence · HEADS + head."""
    return plane.to(tl.int64) * row_start(end, origin)
