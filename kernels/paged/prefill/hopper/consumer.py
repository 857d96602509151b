"""A consumer warpgroup, which attends for 64 rows of each item and stores them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from kcli.kernels.common.softmax import SoftmaxState
from kcli.kernels.paged.prefill.call import Call
from kcli.kernels.paged.prefill.combine import arrives_last, combine, expect_splits
from kcli.kernels.paged.prefill.epilogue import finish, store_partial, store_rows
from kcli.kernels.paged.prefill.hopper.attend import attend
from kcli.kernels.paged.prefill.hopper.layouts import accumulator, axes, row_major
from kcli.kernels.paged.prefill.hopper.ring import Ring, receive_item, release, stage_of, wait_full
from kcli.kernels.paged.prefill.item import Item, queries_at
from kcli.kernels.paged.prefill.repair import needs_repair, repair
from kcli.kernels.runtime.compat import thread_barrier

_FEW_ROWS = gl.constexpr(8)


@gluon.jit
def _store(
    state: SoftmaxState,
    staging: gl.shared_memory_descriptor,
    call: Call,
    item: Item,
    PART: gl.constexpr,
    SIZES: gl.constexpr,
) -> None:
    FIRST_ROW: gl.constexpr = PART * SIZES.part_rows
    rows, dims = axes(SIZES.part_rows, SIZES.block_d, accumulator(SIZES.block_d))
    queries = queries_at(FIRST_ROW + rows, item, SIZES)
    if needs_repair(state, queries, dims, SIZES):
        offsets, channels = axes(2048 // SIZES.block_d, SIZES.block_d, row_major(SIZES.block_d, 8, 4))
        repair(call, item, PART, offsets, channels, SIZES)
    elif item.splits > 1:
        store_partial(state, FIRST_ROW + rows, dims, call, item, SIZES)
    else:  # through shared memory, for stores of 16 bytes
        staging.store(finish(state, queries, call).to(staging.dtype))
        # Otherwise Triton 3.9 fences before the next item's MMA, which then waits for the global stores too.
        fence_async_shared()
        layout: gl.constexpr = row_major(32, 8, 4)  # two rows a thread, so few addresses
        offsets, channels = axes(SIZES.part_rows, SIZES.block_d, layout)
        store_rows(staging.load(layout), queries_at(FIRST_ROW + offsets, item, SIZES), channels, call, SIZES)


@gluon.jit
def _combine(call: Call, item: Item, PART: gl.constexpr, SIZES: gl.constexpr) -> None:
    """A decoded token has few rows and many splits, and a chunk the reverse."""
    layout: gl.constexpr = row_major(SIZES.block_d, 4, 4)
    if PART == 0 and item.end_row - item.first_row <= _FEW_ROWS:
        offsets, dims = axes(4, SIZES.block_d, layout)
        combine(call, item, PART, offsets, dims, 16 if SIZES.block_d <= 128 else 8, SIZES)
    else:
        rows, dims = axes(4096 // SIZES.block_d, SIZES.block_d, layout)
        combine(call, item, PART, rows, dims, 4, SIZES)


@gluon.jit
def _keep_step(k: Ring, v: Ring, first_step: gl.tensor, item: Item) -> None:
    """For a warpgroup without rows. It cannot skip ahead, since a barrier tells only two phases apart."""
    for step in range(first_step, first_step + item.tiles):
        wait_full(k, step)
        thread_barrier()
        release(k, step)
        wait_full(v, step)
        thread_barrier()
        release(v, step)


@gluon.jit
def consume(
    call: Call, items: Ring, q: Ring, k: Ring, v: Ring, PART: gl.constexpr, SIZES: gl.constexpr
) -> None:
    index, step = gl.to_tensor(0), gl.to_tensor(0)
    item = receive_item(items, index)
    while item.tiles > 0:
        if PART == 0 or item.end_row - item.first_row > PART * SIZES.part_rows:
            expect_splits(call, item, PART)
            wait_full(q, index)
            own_q = q.buffers.index(stage_of(q, index) * (SIZES.block_m // SIZES.part_rows) + PART)
            _store(attend(own_q, k, v, step, call, item, PART, SIZES), own_q, call, item, PART, SIZES)
            thread_barrier()
            release(q, index)
            if item.splits > 1:  # noqa: SIM102 - Triton's `and` does not short-circuit
                if arrives_last(call, item, PART):
                    _combine(call, item, PART, SIZES)
        else:
            wait_full(q, index)
            thread_barrier()
            release(q, index)
            _keep_step(k, v, step, item)
        index, step = index + 1, step + item.tiles
        item = receive_item(items, index)
