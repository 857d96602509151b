"""A consumer warpgroup, which attends for 64 rows of each item and stores them.

An item's last P·V runs in the next item's first step, so that is where it is stored. An item that has no rows
for this warpgroup, such as the empty one at the end, still takes that one step.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from kcli.kernels.common.fp8 import as_fp16
from kcli.kernels.common.hopper.layouts import accumulator, pieces_of
from kcli.kernels.common.hopper.mailbox import Mailbox
from kcli.kernels.common.hopper.ring import Ring, release, stage_of, wait_for
from kcli.kernels.paged.prefill.call import Call
from kcli.kernels.paged.prefill.combine import expect_splits
from kcli.kernels.paged.prefill.hopper.attend import (
    attend_tile,
    finished_state,
    no_progress,
    with_empty_acc,
)
from kcli.kernels.paged.prefill.hopper.mailbox import receive_item
from kcli.kernels.paged.prefill.hopper.store import store
from kcli.kernels.paged.prefill.item import queries_at
from kcli.kernels.paged.prefill.scores import scoring_of
from kcli.kernels.runtime.compat import reinterpret, thread_barrier


@gluon.jit
def _convert_in_place(q: gl.shared_memory_descriptor, LAYOUT: gl.constexpr) -> gl.tuple:
    """See `as_fp16`."""
    scaled, unit = as_fp16(q.load(LAYOUT))
    thread_barrier()
    converted = reinterpret(q, gl.float16, q.shape, q.layout)
    converted.store(scaled)
    fence_async_shared()
    thread_barrier()
    return (converted,), unit


@gluon.jit
def consume(
    call: Call, items: Mailbox, q: Ring, k: Ring, v: Ring, PART: gl.constexpr, SIZES: gl.constexpr
) -> None:
    PARTS: gl.constexpr = SIZES.block_m // SIZES.part_rows
    S_LAYOUT: gl.constexpr = accumulator(SIZES.block_n)
    rows = PART * SIZES.part_rows + gl.arange(0, SIZES.part_rows, gl.SliceLayout(1, S_LAYOUT))
    progress, index, first_step = no_progress(k.buffers.dtype, SIZES), gl.to_tensor(0), gl.to_tensor(0)
    is_running, had_rows = index == 0, index != 0
    while is_running:
        item = receive_item(items, index)
        is_running, has_rows = item.tiles > 0, item.end_row - item.first_row > PART * SIZES.part_rows
        if has_rows:
            expect_splits(call, item, PART, SIZES)
        wait_for(q.full, index, is_running)
        own_q, q_unit = pieces_of(q.buffers, stage_of(q, index) * PARTS + PART, SIZES.qk_columns), 1.0
        if q.buffers.dtype != k.buffers.dtype:  # with an fp8 cache, which has tiles of one piece
            own_q, q_unit = _convert_in_place(own_q[0], S_LAYOUT)
        scoring = scoring_of(call, item, queries_at(rows, item, SIZES), q_unit, SIZES)

        steps = gl.where(has_rows, item.tiles, had_rows.to(gl.int32))
        for done in range(steps):
            last = progress
            progress = attend_tile(last, own_q, k, v, first_step, done, call, item, scoring, SIZES)
            if done == 0:
                if had_rows:
                    store(finished_state(last, progress), call, items, index - 1, PART, SIZES)
                progress = with_empty_acc(progress)
        release(q, index)
        if PART > 0:
            # Without rows, it still cannot skip ahead, since a barrier tells only two phases apart.
            for step in range(first_step + steps, first_step + item.tiles):
                wait_for(k.full, step)
                wait_for(v.full, step - 1, step > 0)
                release(k, step)
        index, first_step, had_rows = index + 1, first_step + item.tiles, has_rows
