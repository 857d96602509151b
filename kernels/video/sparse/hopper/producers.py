"""The warps that feed the consumers: one takes the items and gathers Q, and one each loads K and V."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from kcli.kernels.common.hopper.hints import opaque
from kcli.kernels.common.hopper.layouts import BOX_COLUMNS, as_boxes, axes, row_major
from kcli.kernels.common.hopper.mailbox import Mailbox, receive, send
from kcli.kernels.common.hopper.ring import Ring, barrier_of, finish_copies, release, stage_of, wait_free
from kcli.kernels.runtime.compat import copy_async, tma_load
from kcli.kernels.video.layout import BLOCK, Strides, ids_at, rows_at
from kcli.kernels.video.sparse.block_mask import listed_block
from kcli.kernels.video.sparse.hopper.item import (
    TILE,
    Call,
    Item,
    count_tiles,
    item_of,
    own_block,
    route_row,
    sequence_in,
)
from kcli.kernels.video.sparse.pack import packed_rows

_Q_ROWS = gl.constexpr(16)  # copied in one step


@gluon.jit
def _gather_queries(call: Call, item: Item, ring: Ring, index: gl.tensor, HEAD_DIM: gl.constexpr) -> None:
    STRIPS: gl.constexpr = ring.buffers.shape[2] // BOX_COLUMNS
    STEPS: gl.constexpr = BLOCK // _Q_ROWS  # for one block
    rows, dims = axes(_Q_ROWS, BOX_COLUMNS, row_major(32, 8, 1))
    boxes, head = as_boxes(ring.buffers, _Q_ROWS), item.head.to(gl.int64)
    batch_stride, token_stride, head_stride = call.q_strides
    for step in range(opaque(2 * STEPS)):
        block = gl.where(step < STEPS, item.first_block, item.second_block)
        positions = block * BLOCK + step % STEPS * _Q_ROWS + rows
        ids, exists = ids_at(call.perm_ptr, head, positions, sequence_in(call, item))
        for strip in gl.static_range(STRIPS):
            columns = strip * BOX_COLUMNS + dims
            box = boxes.index(
                ((stage_of(ring, index) * 2 + step // STEPS) * STRIPS + strip) * STEPS + step % STEPS
            )
            pointers = rows_at(
                call.q_ptr,
                Strides(batch_stride, token_stride, head_stride, 1, 1),
                call.heads,
                head,
                ids,
                columns,
            )
            copy_async(box, pointers, exists[:, None] & (columns < HEAD_DIM))
    finish_copies(ring, index)


@gluon.jit
def schedule(call: Call, items: Mailbox, q: Ring, HEAD_DIM: gl.constexpr) -> None:
    """It takes a ticket when a buffer of Q falls free, so it is one item ahead of the consumers."""
    index = gl.to_tensor(0)
    is_running = index == 0
    while is_running:
        wait_free(q, index)
        item = item_of(call, gl.atomic_add(call.tickets_ptr, 1, sem="relaxed"))
        send(items, index, item)
        is_running = item.head < call.batch_heads
        if is_running:
            _gather_queries(call, item, q, index, HEAD_DIM)
        index += 1


@gluon.jit
def _routed(call: Call, item: Item, block: gl.tensor, index: gl.tensor, exists: gl.tensor) -> gl.tensor:
    """The first row of a block on the route."""
    list_ptr = call.mask.kv_indices + route_row(call, item.head, block) * call.length
    return listed_block(list_ptr, index, item.shared, call.length, exists) * BLOCK


@gluon.jit
def _load_tile(
    source: tma.tensor_descriptor,
    first_row: gl.tensor,
    rows: gl.tuple,
    ring: Ring,
    step: gl.tensor,
    IS_PRIVATE: gl.constexpr,
) -> None:
    """A private tile is stored as two tiles of 64 rows, and any other as one of 128."""
    STRIPS: gl.constexpr = ring.buffers.shape[2] // BOX_COLUMNS
    wait_free(ring, step)
    full, boxes = barrier_of(ring.full, step), as_boxes(ring.buffers, BLOCK)
    mbarrier.expect(full, TILE * STRIPS * BOX_COLUMNS * 2)
    for half in gl.static_range(2):
        for strip in gl.static_range(STRIPS):
            box = stage_of(ring, step) * 2 * STRIPS + (
                half * STRIPS + strip if IS_PRIVATE else strip * 2 + half
            )
            tma_load(source, [first_row + rows[half], strip * BOX_COLUMNS], full, boxes.index(box))


@gluon.jit
def load_tiles(call: Call, items: Mailbox, q: Ring, source: tma.tensor_descriptor, ring: Ring) -> None:
    """K or V. A tile's second half repeats its first where there is no more, so no foreign NaN is loaded."""
    first_summary, head_rows = packed_rows(call.tokens, call.video_len)
    index, step = gl.to_tensor(0), gl.to_tensor(0)
    item = Item(*receive(items, index))
    while item.head < call.batch_heads:
        release(q, index)
        private, context, tiles = count_tiles(item)
        for tile in range(private):
            rows: gl.tuple = ()
            for part in gl.static_range(2):
                block, own = own_block(item, part)
                rows += (_routed(call, item, block, (item.shared & -2) + tile, tile < own),)
            _load_tile(source, item.head * head_rows, rows, ring, step, True)
            step += 1
        for tile in range(tiles):
            listed, summary = 2 * (tile - context), tile - (tiles - item.summary_tiles)
            if (listed >= 0) & (summary < 0):
                first = _routed(call, item, item.first_block, listed, listed >= 0)
                second = _routed(call, item, item.first_block, listed + 1, listed >= 0)
            else:
                in_context = item.context_start + (context - 1 - tile) * TILE
                first = gl.where(summary >= 0, first_summary + summary * TILE, in_context)
                end = gl.where(summary >= 0, head_rows, item.key_len)
                second = gl.where(first + BLOCK < end, first + BLOCK, first)
            _load_tile(source, item.head * head_rows, (first, second), ring, step, False)
            step += 1
        index += 1
        item = Item(*receive(items, index))
