"""The warps that feed the consumers: one schedules, one loads Q, and one each loads K and V.

An fp8 cache is loaded into rings of its own, from which a warpgroup converts it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from kcli.kernels.common.dependent_launch import pdl_wait
from kcli.kernels.common.hopper.fp8 import from_pairs
from kcli.kernels.common.hopper.hints import opaque
from kcli.kernels.common.hopper.layouts import BOX_COLUMNS, as_boxes, axes, row_major
from kcli.kernels.common.hopper.mailbox import Mailbox, send
from kcli.kernels.common.hopper.ring import (
    Ring,
    barrier_of,
    buffer_of,
    finish_copies,
    release,
    stage_of,
    wait_for,
    wait_free,
)
from kcli.kernels.paged.gather import BlockTable, in_cache, load_page_ids
from kcli.kernels.paged.prefill.call import Call
from kcli.kernels.paged.prefill.epilogue import clear_padding
from kcli.kernels.paged.prefill.hopper.mailbox import receive_item
from kcli.kernels.paged.prefill.item import Item, q_pointers, queries_at, table_of
from kcli.kernels.paged.prefill.scheduler import for_each_item, leave
from kcli.kernels.runtime.compat import copy_async, reinterpret, thread_barrier, tma_load

# The next ticket is taken this many tiles before K's last load. Any earlier would unbalance the CTAs.
_LOOKAHEAD = gl.constexpr(2)
_ONE_WARP = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))
_Q_ROWS = gl.constexpr(16)  # copied in one step


@gluon.jit
def _offer(call: Call, item: Item, index: gl.tensor, context: gl.tuple, SIZES: gl.constexpr) -> None:
    items, wants_item = context
    send(items, index, item)
    mbarrier.wait(wants_item, index & 1)


@gluon.jit
def schedule(
    call: Call,
    items: Mailbox,
    wants_item: gl.shared_memory_descriptor,
    SIZES: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    pdl_wait(PDL)  # for all warps: the others touch no memory before they get an item
    lanes = gl.arange(0, SIZES.block_batch, _ONE_WARP)
    count, first_token, end_token = for_each_item(call, lanes, _offer, (items, wants_item), SIZES)
    send(items, count, (count * 0,) * len(Item._fields))
    leave(call)
    rows, dims = axes(4, SIZES.block_dv, row_major(SIZES.block_dv, 8, 1))
    clear_padding(first_token, end_token, rows, dims, call, SIZES)


@gluon.jit
def load_queries(call: Call, items: Mailbox, ring: Ring, SIZES: gl.constexpr) -> None:
    """By cp.async, since a TMA box cannot hold the rows of every group size."""
    COLUMNS: gl.constexpr = SIZES.qk_columns // BOX_COLUMNS
    STEPS: gl.constexpr = SIZES.part_rows // _Q_ROWS  # for one warpgroup
    rows, dims = axes(_Q_ROWS, BOX_COLUMNS, row_major(32, 8, 1))  # two rows a thread
    boxes = as_boxes(ring.buffers, _Q_ROWS)
    index = gl.to_tensor(0)
    item = receive_item(items, index)
    while item.tiles > 0:
        wait_free(ring, index)
        for step in range(gl.cdiv(item.end_row - item.first_row, _Q_ROWS)):
            queries = queries_at(step * _Q_ROWS + rows, item, SIZES)
            buffer = stage_of(ring, index) * (SIZES.block_m // SIZES.part_rows) + step // STEPS
            for column in gl.static_range(COLUMNS):
                pointers, mask = q_pointers(call, queries, column * BOX_COLUMNS + dims, SIZES)
                copy_async(boxes.index((buffer * COLUMNS + column) * STEPS + step % STEPS), pointers, mask)
        finish_copies(ring, index)
        index += 1
        item = receive_item(items, index)


@gluon.jit
def _pages_of(tile: gl.tensor, table: BlockTable, item: Item, SIZES: gl.constexpr) -> gl.tensor:
    """Lane n gets the page of the tile's nth run. A run that must not be read gets −1."""
    offsets = gl.arange(0, 32, _ONE_WARP) * SIZES.page_run
    keys = tile * SIZES.block_n + offsets
    is_read = (offsets < SIZES.block_n) & (keys + SIZES.page_run > item.first_key) & (tile >= item.first_tile)
    return load_page_ids(table, keys, gl.where(is_read, item.end_key, -SIZES.block_n), SIZES.page_size)


@gluon.jit
def load_cache(
    call: Call,
    items: Mailbox,
    cache: tma.tensor_descriptor,
    ring: Ring,
    wants_item: gl.shared_memory_descriptor,  # or None
    LAG: gl.constexpr,  # steps from a tile's own to that which uses it
    SIZES: gl.constexpr,
) -> None:
    """K or V, from the last tile to the first. TMA reads nothing for page −1, and fills its box instead."""
    RUNS: gl.constexpr = SIZES.block_n // SIZES.page_run
    WIDTH: gl.constexpr = cache.block_shape[3]
    STAGES: gl.constexpr = ring.full.shape[0]
    COLUMNS: gl.constexpr = ring.buffers.shape[0] * ring.buffers.shape[2] // (STAGES * WIDTH)
    boxes = reinterpret(
        ring.buffers, cache.dtype, [STAGES * COLUMNS * RUNS, 1, 1, SIZES.page_run, WIDTH], cache.layout
    )
    lanes = gl.arange(0, 32, _ONE_WARP)
    index, step = gl.to_tensor(0), gl.to_tensor(0)
    item = receive_item(items, index)
    while item.tiles > 0:
        table = table_of(call, item)
        next_pages = _pages_of(item.first_tile + item.tiles - 1, table, item, SIZES)
        for left in range(item.tiles - 1, -1, -1):
            if wants_item is not None:
                mbarrier.arrive(wants_item, pred=left == gl.minimum(item.tiles - 1, _LOOKAHEAD))
            tile = item.first_tile + left
            pages = gl.where(in_cache(next_pages, table.pages), next_pages, -1).to(gl.int32)
            next_pages = _pages_of(tile - 1, table, item, SIZES)
            wait_free(ring, step, LAG)
            full, first_box = barrier_of(ring.full, step), stage_of(ring, step) * COLUMNS * RUNS
            mbarrier.expect(full, SIZES.block_n * COLUMNS * WIDTH * 2)
            for run in range(opaque(RUNS)):
                page = gl.sum(gl.where(lanes == run, pages, 0))
                slot = (tile * SIZES.block_n + run * SIZES.page_run).to(gl.uint32) % SIZES.page_size
                slot = slot.to(gl.int32) if SIZES.page_size > SIZES.page_run else 0
                for column in gl.static_range(COLUMNS):
                    box = boxes.index(first_box + column * RUNS + run)
                    tma_load(cache, [page, item.kv_head, slot, column * WIDTH], full, box)
            step += 1
        index += 1
        item = receive_item(items, index)


@gluon.jit
def _convert_tile(
    stored: Ring, converted: Ring, step: gl.tensor, LAG: gl.constexpr, SIZES: gl.constexpr
) -> None:
    COLUMNS: gl.constexpr = converted.buffers.shape[2]
    ROWS: gl.constexpr = 4096 // COLUMNS  # in one step, within the warpgroup's few registers
    layout: gl.constexpr = row_major(COLUMNS // 2, 4, 4)
    wait_for(stored.full, step)
    wait_free(converted, step, LAG)
    for first in gl.static_range(0, SIZES.block_n, ROWS):
        pairs = buffer_of(stored, step).slice(first, ROWS).load(layout)
        buffer_of(converted, step).slice(first, ROWS).store(from_pairs(pairs, SIZES.fp8))
    fence_async_shared()
    thread_barrier()
    release(stored, step)
    mbarrier.arrive(barrier_of(converted.full, step))


@gluon.jit
def convert(items: Mailbox, stored_k: Ring, stored_v: Ring, k: Ring, v: Ring, SIZES: gl.constexpr) -> None:
    index, step = gl.to_tensor(0), gl.to_tensor(0)
    item = receive_item(items, index)
    while item.tiles > 0:
        for _ in range(item.tiles):
            _convert_tile(stored_k, k, step, 0, SIZES)
            _convert_tile(stored_v, v, step, 1, SIZES)
            step += 1
        index += 1
        item = receive_item(items, index)
