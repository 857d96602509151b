"""A work item: a pair of query blocks, and the tiles of 128 keys that they take, in this order.

1. Private tiles, which hold one block of keys for each query block, from where their routes differ.
2. The tail and the context, from the last tile to the first, so that the one that needs a mask comes first.
3. The blocks that both routes share.
4. The summaries.

Tail and context queries have no route, and take all keys as their context.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kcli.kernels.video.layout import BLOCK, Sequence, sequence_of
from kcli.kernels.video.sparse.block_mask import BlockMask

TILE = gl.constexpr(2 * BLOCK.value)


class Call(NamedTuple):
    q_ptr: gl.tensor
    out_ptr: gl.tensor
    lse_ptr: gl.tensor  # or None
    perm_ptr: gl.tensor
    key_lens_ptr: gl.tensor  # or None
    tickets_ptr: gl.tensor
    mask: BlockMask
    q_strides: gl.tuple  # the first three of `Strides`
    heads: gl.tensor
    batch_heads: gl.tensor
    video_start: gl.tensor
    video_len: gl.tensor
    tokens: gl.tensor
    length: gl.tensor
    scale_log2: gl.tensor


class Item(NamedTuple):
    head: gl.tensor  # in batch · heads; past the last, there are no more items
    first_block: gl.tensor
    second_block: gl.tensor  # the first again, if that is the last of its kind
    first_count: gl.tensor  # of the blocks on its route
    second_count: gl.tensor
    shared: gl.tensor
    summary_tiles: gl.tensor
    context_start: gl.tensor
    key_len: gl.tensor
    video_len: gl.tensor


@gluon.jit
def route_row(call: Call, head: gl.tensor, block: gl.tensor) -> gl.tensor:
    return head.to(gl.int64) * (call.video_len // BLOCK) + block


@gluon.jit
def item_of(call: Call, ticket: gl.tensor) -> Item:
    """All heads' pairs without a route come first, since they take longest."""
    blocks, token_blocks = call.video_len // BLOCK, gl.cdiv(call.tokens, BLOCK)
    exact_pairs = gl.cdiv(token_blocks - blocks, 2)
    is_video = ticket >= call.batch_heads * exact_pairs
    pairs = gl.where(is_video, gl.cdiv(blocks, 2), exact_pairs)
    ticket -= gl.where(is_video, call.batch_heads * exact_pairs, 0)
    head = gl.where(pairs > 0, ticket // gl.maximum(pairs, 1), call.batch_heads)
    first = gl.where(is_video, 0, blocks) + ticket % gl.maximum(pairs, 1) * 2
    second = gl.minimum(first + 1, gl.where(is_video, blocks, token_blocks) - 1)

    index = gl.minimum(head, call.batch_heads - 1) // call.heads
    sequence = sequence_of(call.key_lens_ptr, index, call.video_start, call.video_len, call.tokens)
    has_route = is_video & (sequence.video_len > 0) & (head < call.batch_heads)
    shared = gl.load(call.mask.kv_counts + route_row(call, head, first) * 2, has_route, 0)
    first_count = gl.load(call.mask.kv_counts + route_row(call, head, first) * 2 + 1, has_route, 0)
    second_count = gl.load(call.mask.kv_counts + route_row(call, head, second) * 2 + 1, has_route, 0)
    return Item(
        head,
        first,
        second,
        first_count,
        second_count,
        shared,
        gl.where(has_route & (shared < blocks), gl.cdiv(blocks, TILE), 0),
        gl.where(has_route, blocks * BLOCK, 0),
        sequence.key_len,
        sequence.video_len,
    )


@gluon.jit
def sequence_in(call: Call, item: Item) -> Sequence:
    return Sequence(call.tokens, item.key_len, call.video_start, item.video_len)


@gluon.jit
def own_block(item: Item, PART: gl.constexpr) -> gl.tuple:
    """The query block, and its number of private tiles. An odd shared block counts as private."""
    if PART == 0:
        return item.first_block, item.first_count - (item.shared & -2)
    else:
        return item.second_block, item.second_count - (item.shared & -2)


@gluon.jit
def count_tiles(item: Item) -> gl.tuple:
    """The private tiles, the context's, and all that are not private."""
    private = gl.maximum(item.first_count, item.second_count) - (item.shared & -2)
    context = gl.cdiv(item.key_len - item.context_start, TILE)
    return private, context, item.summary_tiles + context + item.shared // 2
