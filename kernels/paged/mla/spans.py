"""A CTA's part of the Stream-K schedule (paged/scheduler.py): a span of tiles in each of its sequences."""

from typing import NamedTuple

import triton
import triton.language as tl

from kcli.kernels.paged.gather import BlockTable
from kcli.kernels.paged.mla.call import Call
from kcli.kernels.paged.scheduler import Schedule, cta_of, first_tile_of, sequence_of, stream_k, visible_keys


class TileRange(NamedTuple):
    """The CTA's tiles are [begin, end) in the schedule's numbering."""

    schedule: Schedule
    begin: tl.tensor
    end: tl.tensor


class Cursor(NamedTuple):
    sequence: tl.tensor  # among those that are scheduled together
    start: tl.tensor  # its first tile, in the schedule's numbering


class Span(NamedTuple):
    sequence: tl.tensor
    first_position: tl.tensor  # of its first new token
    end_key: tl.tensor
    first_tile: tl.tensor  # in the sequence's own numbering
    end_tile: tl.tensor
    is_split: tl.tensor
    first_cta: tl.tensor  # of those that share the sequence
    last_cta: tl.tensor
    following: Cursor


@triton.jit
def _sequence(index: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    return tl.program_id(2).to(tl.int64) * SIZES.block_batch + index


@triton.jit
def count_tiles(call: Call, lanes: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """Of each sequence. `lanes` counts to `block_batch`."""
    sequences = _sequence(lanes, SIZES)
    lengths = tl.load(call.pointers.lens + sequences * call.strides.lens, sequences < call.batch)
    return tl.where(
        sequences < call.batch, visible_keys(lengths, call.capacity, None, SIZES.block_n).tiles, 0
    )


@triton.jit
def tile_range_of(tile_counts: tl.tensor) -> TileRange:
    schedule = stream_k(tile_counts)
    return TileRange(
        schedule, first_tile_of(tl.program_id(1), schedule), first_tile_of(tl.program_id(1) + 1, schedule)
    )


@triton.jit
def cursor_at(tile: tl.tensor, tile_counts: tl.tensor) -> Cursor:
    sequence, start = sequence_of(tile, tile_counts)
    return Cursor(sequence, start)


@triton.jit
def span_at(cursor: Cursor, tile_range: TileRange, call: Call, SIZES: tl.constexpr) -> Span:
    sequence, start = _sequence(cursor.sequence, SIZES), cursor.start
    keys = visible_keys(
        tl.load(call.pointers.lens + sequence * call.strides.lens), call.capacity, None, SIZES.block_n
    )
    return Span(
        sequence,
        keys.length - call.tokens,
        keys.end,
        tl.maximum(tile_range.begin - start, 0),
        tl.minimum(tile_range.end - start, keys.tiles),
        (start < tile_range.begin) | (start + keys.tiles > tile_range.end),
        cta_of(start, tile_range.schedule),
        cta_of(start + keys.tiles - 1, tile_range.schedule),
        Cursor(cursor.sequence + 1, start + keys.tiles),
    )


@triton.jit
def table_of(span: Span, call: Call) -> BlockTable:
    row_ptr = call.pointers.table + span.sequence * call.stride_table_batch
    return BlockTable(row_ptr, call.strides.table_page, call.pages)
