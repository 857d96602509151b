"""Batch invariance: split-KV at fixed positions.

Keys are cut into segments of one size, counted from the sequence's start. Each segment's state is computed
from nothing, and the states are merged one at a time, in order. A tile or a segment in which a row sees no
key changes none of its bits. So a row's arithmetic is the same in whatever block, chunk or batch it stands.

The scheduler is still free to choose who computes a segment. A long block's segments are shared among CTAs,
like any splits. Otherwise one CTA takes them all as a chain, and merges each as soon as it has it.
"""

import triton
import triton.language as tl

from kcli.kernels.paged.prefill.call import Call
from kcli.kernels.paged.prefill.item import Item
from kcli.kernels.paged.prefill.workspace import chain_slot, is_chained, queue_slots


@triton.jit
def splits_by_segment(
    wanted: tl.tensor, first_key: tl.tensor, end_key: tl.tensor, SIZES: tl.constexpr
) -> tl.tensor:
    """For sequences that the scheduler would cut into `wanted` splits."""
    KEYS: tl.constexpr = SIZES.segment_tiles * SIZES.block_n
    segments = tl.cdiv(end_key, KEYS) - first_key // KEYS
    return tl.where(
        (wanted > 1) & (segments > 1) & (segments <= queue_slots()), segments, tl.minimum(wanted, 1)
    )


@triton.jit
def first_slot_or_chain(first_ticket: tl.tensor, splits: tl.tensor, queue: tl.tensor) -> tl.tensor:
    """A block's segments are shared only while its queue has slots left."""
    is_shared = (splits > 1) & (first_ticket + splits <= queue_slots())
    return tl.where(is_shared, queue * queue_slots() + first_ticket, chain_slot())


@triton.jit
def visit_segments(
    call: Call, block: Item, index: tl.tensor, VISIT: tl.constexpr, context: tl.tuple, SIZES: tl.constexpr
) -> tl.tensor:
    """Visits a ticket's segments, each as an item, and counts them. `block` still has all its tiles."""
    TILES: tl.constexpr = SIZES.segment_tiles
    end_tile = block.first_tile + block.tiles
    first, splits, count = (
        block.first_key // (TILES * SIZES.block_n) + block.split,
        block.splits,
        index * 0 + 1,
    )
    if is_chained(block.first_slot):
        first = block.first_tile // TILES
        splits = tl.cdiv(end_tile, TILES) - first
        count = tl.where(block.split == 0, splits, 0)  # the block's other tickets have nothing left to do
    for step in tl.range(count, num_stages=1):
        first_tile = tl.maximum(block.first_tile, (first + step) * TILES)
        tiles = tl.minimum(end_tile, (first + step + 1) * TILES) - first_tile
        item = Item(
            block.sequence,
            block.kv_head,
            block.first_row,
            block.end_row,
            block.first_token,
            block.first_position,
            block.first_key,
            tl.where(tiles > 0, block.end_key, 0),
            first_tile,
            tl.maximum(tiles, 1),
            block.split + step,
            splits,
            block.first_slot,
        )
        VISIT(call, item, index + step, context, SIZES)
    return count
