"""A consumer warpgroup, which attends for one of each item's two query blocks and stores it."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kcli.kernels.common.hopper.hints import opaque
from kcli.kernels.common.hopper.layouts import axes, by_sector
from kcli.kernels.common.hopper.mailbox import Mailbox, read, receive
from kcli.kernels.common.hopper.ring import Ring, release, stage_of, wait_for
from kcli.kernels.common.hopper.softmax import rescaled
from kcli.kernels.common.softmax import LN_2, softmax_finish
from kcli.kernels.video.layout import BLOCK, ids_at, table_width
from kcli.kernels.video.sparse.hopper.attend import (
    State,
    attend_private,
    empty_state,
    first_tile,
    last_product,
    next_tile,
)
from kcli.kernels.video.sparse.hopper.item import (
    TILE,
    Call,
    Item,
    count_tiles,
    own_block,
    route_row,
    sequence_in,
)
from kcli.kernels.video.sparse.kernel import output_offsets


@gluon.jit
def _store(state: State, call: Call, item: Item, PART: gl.constexpr, HEAD_DIM: gl.constexpr) -> None:
    BLOCK_D: gl.constexpr = state.acc.shape[1]
    rows, dims = axes(BLOCK, BLOCK_D, by_sector(BLOCK_D))
    head, positions = item.head.to(gl.int64), own_block(item, PART)[0] * BLOCK + rows
    ids, exists = ids_at(call.perm_ptr, head, positions, sequence_in(call, item))
    row_sum = gl.convert_layout(gl.sum(state.sums, 1), state.row_max.type.layout)
    normaliser, lse = softmax_finish(state.row_max, row_sum, BASE_2=True)
    out = rescaled(state.acc, normaliser).to(call.out_ptr.dtype.element_ty)
    out_ptr = call.out_ptr + output_offsets(call.heads, head, call.tokens, ids, dims, HEAD_DIM)
    gl.store(out_ptr, gl.convert_layout(out, by_sector(BLOCK_D)), exists[:, None] & (dims < HEAD_DIM))
    if call.lse_ptr is not None:
        gl.store(
            call.lse_ptr + head * call.tokens + ids, gl.convert_layout(lse * LN_2, rows.type.layout), exists
        )


@gluon.jit
def consume(
    call: Call, items: Mailbox, q: Ring, k: Ring, v: Ring, PART: gl.constexpr, HEAD_DIM: gl.constexpr
) -> None:
    index, step, scale = gl.to_tensor(0), gl.to_tensor(0), call.scale_log2
    item = Item(*receive(items, index))
    while item.head < call.batch_heads:
        block, own = own_block(item, PART)
        private, _, tiles = count_tiles(item)
        state = empty_state(q.buffers.shape[2])
        wait_for(q.full, index)
        own_q = q.buffers.index(stage_of(q, index) * 2 + PART)
        # As if it were another: ptxas 12.8 would compute the later MMAs' descriptors only if this loop runs.
        same_q = q.buffers.index(stage_of(q, index) * 2 + opaque(PART))
        for tile in range(own):
            state = attend_private(state, same_q, k, v, step + tile, scale, PART)
        for tile in range(own, private):  # it cannot skip ahead, since a barrier tells only two phases apart
            wait_for(k.full, step + tile)
            release(k, step + tile)
            wait_for(v.full, step + tile)
            release(v, step + tile)
        step += private
        if tiles > 0:
            unbiased, last_keys = (
                tiles - item.summary_tiles,
                (item.key_len - item.context_start - 1 & TILE - 1) + 1,
            )
            bias_ptr = call.mask.bias + route_row(call, item.head, block) * table_width(
                call.video_len // BLOCK
            )
            state, weights = first_tile(state, own_q, k, step, scale, last_keys, bias_ptr, unbiased == 0)
            for tile in range(1, unbiased):
                state, weights = next_tile(state, weights, own_q, k, v, step + tile, scale, None)
            for tile in range(gl.maximum(unbiased, 1), tiles):
                tile_bias_ptr = bias_ptr + (tile - unbiased) * TILE
                state, weights = next_tile(state, weights, own_q, k, v, step + tile, scale, tile_bias_ptr)
            state = last_product(state, weights, v, step + tiles - 1)
        item = Item(*read(items, index))  # again, so that it holds no registers meanwhile
        _store(state, call, item, PART, HEAD_DIM)
        release(q, index)
        index, step = index + 1, step + tiles
        item = Item(*receive(items, index))
