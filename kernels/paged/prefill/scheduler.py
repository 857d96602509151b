"""The scheduler of a persistent grid. It runs on the device, in every CTA, and needs no planning launch.

Work items wait in two queues: the compute-bound ones of prompts, and the memory-bound ones of sequences with
few queries. Just enough CTAs to saturate the memory start on the second, so both kinds run at once. A CTA
takes the next ticket of its queue from a counter, and moves to the other queue when its own is empty.

Each queue goes through the batch twice: first for the long sequences, whose keys are split, and then for the
others. A sequence's later blocks see more keys, so they come first. Splits depend only on the lengths, so the
bits do not depend on which CTA takes what.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from kcli.kernels.paged.prefill.call import Call, filled
from kcli.kernels.paged.prefill.item import Item
from kcli.kernels.paged.prefill.segments import first_slot_or_chain, splits_by_segment, visit_segments
from kcli.kernels.paged.prefill.workspace import (
    SLOTS_PER_CTA,
    close_counter,
    counter_at,
    increment,
    open_counter,
    slot_count,
)
from kcli.kernels.paged.scheduler import visible_keys

# A queue's number is also its counter's.
_COMPUTE_BOUND, _MEMORY_BOUND, _FINISHED_CTAS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
_LONG, _SHORT, _EXHAUSTED = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)

_MEMORY_BOUND_ROWS = tl.constexpr(64)
_SATURATING_SHARE = tl.constexpr(0.45)  # of the SMs, that can draw the memory's whole bandwidth
_ROUND_KEYS = tl.constexpr(6144)  # splits of this length hide their combine, so a CTA may get several
_MIN_SPLIT_KEYS = tl.constexpr(256)
_MAX_SPLITS = tl.constexpr(32)


class _Sequences(NamedTuple):
    first_token: tl.tensor
    queries: tl.tensor  # negative if cu_seqlens_q decreases
    length: tl.tensor
    first_key: tl.tensor
    end_key: tl.tensor
    blocks: tl.tensor
    tiles: tl.tensor  # of its longest block
    queue: tl.tensor


class _Plan(NamedTuple):
    batch: tl.tensor  # 0 if cu_seqlens_q decreases anywhere
    splits_per_tile: tl.tensor
    first_phase: tl.tensor
    compute_ctas: tl.tensor  # the first so many start on the compute-bound queue
    queues: tl.tensor  # that have work


class _Cursor(NamedTuple):
    """A CTA's tickets only grow, so each search goes on from the last."""

    phase: tl.tensor
    first_sequence: tl.tensor
    first_ticket: tl.tensor


@triton.jit
def _start_of(call: Call, sequences: tl.tensor) -> tl.tensor:
    start = tl.load(
        call.pointers.starts + tl.cast(tl.minimum(sequences, call.batch), tl.int64) * call.strides.starts
    )
    return tl.minimum(tl.maximum(start, 0), call.tokens).to(tl.int32)


@triton.jit
def _load_sequences(call: Call, sequences: tl.tensor, SIZES: tl.constexpr) -> _Sequences:
    first_token = _start_of(call, sequences)
    queries = _start_of(call, sequences + 1) - first_token
    index, exists = sequences.to(tl.int64), sequences < call.batch
    length = tl.load(call.pointers.lens + index * call.strides.lens, exists, 0)
    given_first = None
    if call.pointers.first_keys is not None:
        given_first = tl.load(call.pointers.first_keys + index * call.strides.first_keys, exists, 0)
    window = None if call.window_left is None else call.window_left + queries
    length, first_key, end_key, tiles = visible_keys(
        length, call.capacity, window, SIZES.block_n, given_first
    )
    if call.window_left is not None:
        tiles = tl.minimum(tiles, (call.window_left + SIZES.block_m // SIZES.group) // SIZES.block_n + 2)
    rows = queries * SIZES.group
    queue = tl.where(rows <= _MEMORY_BOUND_ROWS, _MEMORY_BOUND, _COMPUTE_BOUND)
    blocks = (rows + (SIZES.block_m - 1)) // SIZES.block_m
    return _Sequences(first_token, queries, length, first_key, end_key, blocks, tiles, queue)


@triton.jit
def _total(work: tl.tensor) -> tl.tensor:
    """Only after an integer reduction does ptxas know that all lanes agree, and that no branch diverges."""
    return tl.max((work * 0 + tl.sum(work)).to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def _plan(call: Call, lanes: tl.tensor, SIZES: tl.constexpr) -> _Plan:
    compute_work, memory_work, longest = filled(lanes, 0.0), filled(lanes, 0.0), lanes * 0
    DECREASES: tl.constexpr = 1 << 30
    for first in tl.range(0, call.batch, SIZES.block_batch, num_stages=1):
        sequences = _load_sequences(call, first + lanes, SIZES)
        tiles = sequences.blocks.to(tl.float32) * sequences.tiles.to(tl.float32)
        compute_work += tl.where(sequences.queue == _COMPUTE_BOUND, tiles, 0.0)
        memory_work += tl.where(sequences.queue == _MEMORY_BOUND, tiles, 0.0)
        longest = tl.maximum(longest, tl.where(sequences.queries > 0, sequences.tiles, 0))
        longest = tl.where(sequences.queries < 0, DECREASES, longest)
    compute_tiles, memory_tiles, most_tiles = _total(compute_work), _total(memory_work), tl.max(longest)

    ctas, all_tiles = tl.num_programs(0), tl.maximum(compute_tiles + memory_tiles, 1.0)
    fair_share = all_tiles * SIZES.kv_heads / ctas
    rounds = tl.minimum(tl.maximum(tl.floor(fair_share * (SIZES.block_n / _ROUND_KEYS)), 1.0), SLOTS_PER_CTA)
    # Splits are rounded down, so the long sequences have at most `rounds` tickets a CTA, and fit the slots.
    splits_per_tile = tl.minimum(rounds / fair_share, SIZES.block_n / _MIN_SPLIT_KEYS) * (1 + 2.0**-14)
    memory_ctas = tl.ceil(ctas * tl.minimum(memory_tiles / all_tiles, _SATURATING_SHARE)).to(tl.int32)
    return _Plan(
        tl.where(most_tiles == DECREASES, 0, call.batch),
        splits_per_tile,
        tl.where(most_tiles * splits_per_tile >= 1, _LONG, _SHORT),
        tl.where(compute_tiles > 0, ctas - memory_ctas, 0),
        tl.where((compute_tiles > 0) & (memory_tiles > 0), 2, 1),
    )


@triton.jit
def _find(
    call: Call,
    plan: _Plan,
    queue: tl.tensor,
    ticket: tl.tensor,
    cursor: _Cursor,
    lanes: tl.tensor,
    SIZES: tl.constexpr,
) -> tl.tuple:
    """Returns the cursor, the ticket's sequence, and which of that sequence's tickets it is."""
    phase, first_sequence, first_ticket = cursor
    counts, is_found = lanes * 0, phase < 0
    while (phase != _EXHAUSTED) & (not is_found):
        sequences = _load_sequences(call, first_sequence + lanes, SIZES)
        splits = _splits(sequences, plan, SIZES)
        is_here = (sequences.queue == queue) & (tl.where(splits > 0, _LONG, _SHORT) == phase)
        is_here &= first_sequence + lanes < plan.batch
        counts = tl.where(is_here, sequences.blocks * tl.maximum(splits, 1) * SIZES.kv_heads, 0)
        end_ticket = first_ticket + tl.sum(counts)
        is_found = ticket < end_ticket
        if not is_found:
            first_sequence, first_ticket = first_sequence + SIZES.block_batch, end_ticket
            if first_sequence >= plan.batch:
                phase, first_sequence = phase + 1, first_sequence * 0
    is_earlier = first_ticket + tl.cumsum(counts) <= ticket
    sequence = first_sequence + tl.sum(is_earlier.to(tl.int32))
    index = ticket - first_ticket - tl.sum(tl.where(is_earlier, counts, 0))
    return _Cursor(phase, first_sequence, first_ticket), sequence, index


@triton.jit
def _splits(sequences: _Sequences, plan: _Plan, SIZES: tl.constexpr) -> tl.tensor:
    """0 for a short sequence."""
    splits = tl.minimum(sequences.tiles * plan.splits_per_tile, _MAX_SPLITS).to(tl.int32)
    if SIZES.segment_tiles:
        splits = splits_by_segment(splits, sequences.first_key, sequences.end_key, SIZES)
    return splits


@triton.jit
def _divide(x: tl.tensor, divisor: tl.tensor) -> tl.tuple:
    """Quotient and remainder. Unsigned division is cheaper."""
    quotient = (tl.cast(x, tl.uint32) // tl.cast(divisor, tl.uint32)).to(tl.int32)
    return quotient, x - quotient * divisor


@triton.jit
def _item(
    call: Call, plan: _Plan, sequence: tl.tensor, ticket: tl.tensor, index: tl.tensor, SIZES: tl.constexpr
) -> Item:
    own = _load_sequences(call, sequence, SIZES)
    splits = tl.maximum(_splits(own, plan, SIZES), 1)
    index, split = _divide(index, splits)
    # The heads go in sections whose keys fit L2 together. The last section is the largest.
    section_heads = tl.minimum(tl.maximum(SIZES.l2_tiles / own.tiles, 1.0), SIZES.kv_heads).to(tl.int32)
    section, index = _divide(own.blocks * SIZES.kv_heads - 1 - index, own.blocks * section_heads)
    block, head = _divide(index, tl.minimum(section_heads, SIZES.kv_heads - section * section_heads))

    first_row = block * SIZES.block_m
    end_row = tl.minimum(first_row + SIZES.block_m, own.queries * SIZES.group)
    first_position = own.length - own.queries
    first, end = own.first_key, own.end_key
    if SIZES.causal:
        end = tl.maximum(tl.minimum(end, first_position + (end_row - 1) // SIZES.group + 1), 0)
    if call.window_left is not None:
        first = tl.minimum(
            tl.maximum(first, first_position + first_row // SIZES.group - call.window_left), end
        )
    first_tile = first // SIZES.block_n
    tiles, first_slot = tl.cdiv(end, SIZES.block_n) - first_tile, ticket - split
    if SIZES.segment_tiles:  # `visit_segments` divides the tiles
        first_slot = first_slot_or_chain(first_slot, splits, own.queue)
    else:
        tiles, spare = _divide(tiles, splits)
        first_tile += split * tiles + tl.minimum(split, spare)
        tiles += (split < spare).to(tl.int32)
        # The two queues take slots from opposite ends.
        first_slot = tl.where(
            own.queue == _COMPUTE_BOUND, first_slot, slot_count(SIZES) - first_slot - splits
        )
    return Item(
        sequence,
        section * section_heads + head,
        first_row,
        end_row,
        own.first_token,
        first_position,
        own.first_key,
        tl.where(tiles > 0, own.end_key, 0),  # an empty split gets one tile, and sees nothing in it
        first_tile,
        tl.maximum(tiles, 1),
        split,
        splits,
        first_slot,
    )


@triton.jit
def for_each_item(
    call: Call, lanes: tl.tensor, VISIT: tl.constexpr, context: tl.tuple, SIZES: tl.constexpr
) -> tl.tuple:
    """Runs `VISIT(call, item, items before it, context, SIZES)`. `lanes` counts to `block_batch`.

    Returns the number of items, and the range of tokens that belong to sequences.
    """
    plan, cta = _plan(call, lanes, SIZES), tl.program_id(0)
    # The first ticket comes from the CTA's index, which saves a round trip to the counter.
    queue = tl.where(cta < plan.compute_ctas, _COMPUTE_BOUND, _MEMORY_BOUND)
    ticket = tl.where(cta < plan.compute_ctas, cta, cta - plan.compute_ctas)
    start = _Cursor(plan.first_phase, cta * 0, cta * 0)
    cursor, queues_left, items, is_open = start, plan.queues, cta * 0, cta < 0
    while queues_left > 0:
        cursor, sequence, index = _find(call, plan, queue, ticket, cursor, lanes, SIZES)
        if cursor.phase != _EXHAUSTED:
            item = _item(call, plan, sequence, ticket, index, SIZES)
            if SIZES.segment_tiles:
                items += visit_segments(call, item, items, VISIT, context, SIZES)
            else:
                VISIT(call, item, items, context, SIZES)
                items += 1
        else:
            cursor, queue, queues_left, is_open = start, 1 - queue, queues_left - 1, cta < 0
        if queues_left > 0:
            if not is_open:
                open_counter(counter_at(call, queue))
                is_open = cta >= 0
            dealt = tl.where(
                queue == _COMPUTE_BOUND, plan.compute_ctas, tl.num_programs(0) - plan.compute_ctas
            )
            ticket = dealt + increment(counter_at(call, queue))
    return items, _start_of(call, 0), _start_of(call, plan.batch)


@triton.jit
def leave(call: Call) -> None:
    """After `for_each_item`. The last CTA closes the scheduler's counters."""
    open_counter(counter_at(call, _FINISHED_CTAS))
    if increment(counter_at(call, _FINISHED_CTAS)) == tl.num_programs(0) - 1:
        for counter in tl.static_range(_FINISHED_CTAS + 1):
            close_counter(counter_at(call, counter))
