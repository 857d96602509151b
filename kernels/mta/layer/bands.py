"""Bands of query rows, and how a band of an L × L matrix lies in memory.

A row of the result depends on only a few earlier queries. So the matrices between q·kᵀ and the product with v
exist for one band at a time, in buffers that the next band uses again.

A buffer holds a plane for each sequence and head. A plane holds the band's rows one after another, each only
as far as `row_end`: just past the diagonal, with zeros beyond it. So every row is aligned for vector loads at
any L, and a whole matrix takes half of L × L. Rows are numbered by their queries' positions among the keys.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from kcli.kernels.common.numerics import is_within
from kcli.kernels.mta.layer.config import band_config
from kcli.kernels.runtime.compat import INTERPRETING, zero_unless
from kcli.kernels.runtime.config import MIN_MMA_SIDE, configured
from kcli.kernels.runtime.integers import ceil_div
from kcli.kernels.runtime.launch import cache_by_sizes

_ALIGNMENT_BITS = tl.constexpr(6)
ALIGNMENT = tl.constexpr(1 << _ALIGNMENT_BITS.value)  # rows start and end at multiples of this many columns

_FEW_ROWS = 128  # fewer than in a full pass's bands, whose rounding must not depend on later tokens
_MIN_SPLIT = 128 if INTERPRETING else 512  # columns of a row that are worth a CTA
MAX_SPLITS = tl.constexpr(64)

BAND_ARGUMENTS = ["origin", "first", "end", "length"]  # for `do_not_specialize`


class Band(NamedTuple):
    """Rows first … end − 1 of some sequences, in buffers that start at row `origin`."""

    sequences: int
    heads: int
    origin: int
    first: int
    end: int
    length: int  # of the sequences
    # Each sequence is padding and then one document, whose keys k and v hold from index 0, as a cache does.
    right_aligned: bool = False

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
        return {name: getattr(self, name) for name in BAND_ARGUMENTS} | {"HEADS": self.heads}

    def problem(self, itemsize: int) -> dict[str, object]:
        """For `configured`. A few rows, as in decoding, want other tiles than many."""
        return {"heads": self.heads, "few_rows": self.rows <= MIN_MMA_SIDE, "itemsize": itemsize}

    def with_earlier(self, rows: int) -> "Band":
        return self._replace(first=max(self.origin, self.first - rows))


class Group(NamedTuple):
    """Sequences that are computed together."""

    sequences: slice
    bands: list[Band]


class Plan(NamedTuple):
    groups: list[Group]
    buffer_size: int
    largest: Band  # has as many sequences, rows and columns as any


@cache_by_sizes
def plan_bands(batch: int, heads: int, queries: int, keys: int, context: int, element_bytes: int) -> Plan:
    """As many whole sequences as fit the workspace, or else one sequence in several bands.

    An element takes `element_bytes` over all buffers. They also hold the `context` rows before a band.
    """
    config = configured(band_config(), None)  # never tuned: it trades memory for time
    room, first_query = config.workspace_bytes // element_bytes, keys - queries
    whole = Band(1, heads, first_query, first_query, keys, keys)
    if whole.size <= room or queries <= config.min_rows:
        per_group = max(1, room // whole.size)
        step = ceil_div(batch, ceil_div(batch, per_group))  # even groups
        groups = [
            Group(slice(start, start + step), [whole._replace(sequences=min(step, batch - start))])
            for start in range(0, batch, step)
        ]
        largest = whole._replace(sequences=step)
        return Plan(groups, largest.size, largest)

    bands, end = [], keys
    while end > first_query:
        rows = max(1, room // (heads * (end + 2 * ALIGNMENT.value)) // config.min_rows) * config.min_rows
        first = max(first_query, end - rows)
        bands.append(Band(1, heads, max(first_query, first - context), first, end, keys))
        end = first
    tallest = max(band.end - band.origin for band in bands)
    return Plan(
        [Group(slice(sequence, sequence + 1), bands) for sequence in range(batch)],
        max(band.size for band in bands),
        Band(1, heads, keys - tallest, keys - tallest, keys, keys),
    )


def count_splits(band: Band, wanted: int) -> int:
    """How many CTAs share a row's keys. Only a few rows split, as in decoding."""
    return max(1, min(wanted, band.end // _MIN_SPLIT, MAX_SPLITS.value)) if band.rows <= _FEW_ROWS else 1


@triton.jit
def row_end(row: tl.tensor) -> tl.tensor:
    return ((row >> _ALIGNMENT_BITS) + 1) * ALIGNMENT


@triton.jit
def is_stored(cols: tl.tensor, first_stored: tl.tensor, row: tl.tensor, is_row: tl.tensor) -> tl.tensor:
    """A mask that keeps loads vectorised."""
    return is_within(cols - first_stored, zero_unless(is_row, row_end(row) - first_stored))


@triton.jit
def row_start(row: tl.tensor, origin: tl.tensor) -> tl.tensor:
    """The row's offset in a plane: the sum of `row_end` since the origin. Overflow in the terms cancels."""
    steps, origin_steps = row >> _ALIGNMENT_BITS, origin >> _ALIGNMENT_BITS
    units = (steps + 1) * (row - steps * (ALIGNMENT // 2))
    return (units - (origin_steps + 1) * (origin - origin_steps * (ALIGNMENT // 2))) * ALIGNMENT


@triton.jit
def plane_start(plane: tl.tensor, origin: tl.tensor, end: tl.tensor) -> tl.tensor:
    """The plane's offset in a buffer. A plane is sequence · HEADS + head."""
    return plane.to(tl.int64) * row_start(end, origin)
