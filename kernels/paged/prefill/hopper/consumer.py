"""A consumer warpgroup, which attends for 64 rows of each item.

It issues a tile's Q·Kᵀ and the previous tile's P·V together, and takes the softmax while P·V runs. The other
warpgroup's products fill the tensor cores meanwhile.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, warpgroup_mma, warpgroup_mma_wait

from kcli.kernels.common.fp8 import as_fp16
from kcli.kernels.common.softmax import SoftmaxState
from kcli.kernels.paged.prefill.workspace import trace  # LAB
from kcli.kernels.paged.prefill.call import Call, filled
from kcli.kernels.paged.prefill.combine import arrives_last, combine, expect_splits
from kcli.kernels.paged.prefill.epilogue import finish, store_partial, store_rows
from kcli.kernels.paged.prefill.hopper.layouts import BOX_COLUMNS, accumulator, as_boxes, row_major
from kcli.kernels.paged.prefill.hopper.ring import Ring, buffer_of, receive_item, release, stage_of, wait_full
from kcli.kernels.paged.prefill.item import Item, queries_at, unmasked_tiles
from kcli.kernels.paged.prefill.repair import needs_repair, repair
from kcli.kernels.paged.prefill.scores import Scoring, fold_scores, is_visible, scoring_of, to_scores
from kcli.kernels.runtime.compat import reinterpret, thread_barrier

_FEW_ROWS = gl.constexpr(8)


@gluon.constexpr_function
def _quads(columns):
    return gl.DistributedLinearLayout([[0, 1], [0, 2], [8, 0]] + [[0, 16 << n] for n in range(columns.bit_length() - 5)], [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, columns])


@gluon.jit
def _axes(ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    return gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def _clear_unused(v: Ring, step: gl.tensor, tile: gl.tensor, item: Item, SIZES: gl.constexpr) -> None:
    """TMA loads a page's unused slots too, and 0 · NaN is NaN. Both warpgroups write the same bits."""
    ROWS: gl.constexpr = 64
    STEPS: gl.constexpr = SIZES.block_n // ROWS  # for one strip
    BOXES: gl.constexpr = STEPS * SIZES.block_d // BOX_COLUMNS
    layout: gl.constexpr = row_major(BOX_COLUMNS, 8, 4)
    first, end = item.first_key - tile * SIZES.block_n, item.end_key - tile * SIZES.block_n
    if (first > 0) | (end < SIZES.block_n):
        wait_full(v, step)
        for index in range(BOXES):
            rows = index % STEPS * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
            box = as_boxes(v.buffers, ROWS).index(stage_of(v, step) * BOXES + index)
            box.store(gl.where((rows >= first) & (rows < end), box.load(layout), 0.0))
        fence_async_shared()
        thread_barrier()


@gluon.constexpr_function
def _rescale_ptx(count: int, skip) -> str:
    changed = "".join(f"setp.neu.or.f32 p, ${2 * count + n}, 1.0, p;" for n in (0, 2))
    products = "".join(f"mul.f32 ${n}, ${n}, ${2 * count + n};" for n in range(count))
    if not skip:
        return products
    return f"{{ .reg .pred p; mov.pred p, 0; {changed} vote.sync.any.pred p, p, -1; @!p bra.uni done; {products} done: }}"


@gluon.constexpr_function
def _rescale_constraints(count: int) -> str:
    return ",".join(["=f"] * count + [str(n) for n in range(count)] + ["f"] * count)


@gluon.jit
def _rescaled(acc: gl.tensor, rescale: gl.tensor, SKIP: gl.constexpr) -> gl.tensor:
    """acc · rescale. A warp skips it if none of its rows' maxima grew, which is usual after a few tiles."""
    COUNT: gl.constexpr = acc.shape[1] // 2  # a thread's elements; the first and third are in its two rows
    factors = gl.convert_layout(rescale, gl.SliceLayout(1, acc.type.layout))[:, None]
    return gl.inline_asm_elementwise(_rescale_ptx(COUNT, SKIP), _rescale_constraints(COUNT), [acc, factors], gl.float32, False, COUNT)


@gluon.jit
def _pinned(x: gl.tensor) -> gl.tensor:
    """Computed by now: LLVM would sink it to its first use."""
    return gl.inline_asm_elementwise("", "=f,0", [x], gl.float32, False, 1)


@gluon.jit
def _masked(scores: gl.tensor, first_key: gl.tensor, columns: gl.tensor, call: Call, scoring: Scoring) -> gl.tensor:
    return gl.where(is_visible(first_key, columns, call, scoring), scores, float("-inf"))


@gluon.jit
def _attend(
    q: gl.shared_memory_descriptor,
    k: Ring,
    v: Ring,
    step: gl.tensor,
    turns, turn, q_ring, index,
    call: Call,
    item: Item,
    PART: gl.constexpr,
    SIZES: gl.constexpr,
    CONFIG: gl.constexpr,
) -> SoftmaxState:
    S_LAYOUT: gl.constexpr = accumulator(SIZES.block_n)
    O_LAYOUT: gl.constexpr = accumulator(SIZES.block_d)
    P_LAYOUT: gl.constexpr = gl.DotOperandLayout(0, O_LAYOUT, 2)
    O_ROWS: gl.constexpr = gl.SliceLayout(1, O_LAYOUT)
    DTYPE: gl.constexpr = v.buffers.dtype
    rows, columns = _axes(SIZES.part_rows, SIZES.block_n, S_LAYOUT)
    q_unit = 1.0
    if q.dtype != DTYPE:
        scaled, q_unit = as_fp16(q.load(S_LAYOUT))
        thread_barrier()
        q = reinterpret(q, DTYPE, q.shape, q.layout)
        q.store(scaled)
        fence_async_shared()
        thread_barrier()
    if CONFIG.q_in_registers:
        q = q.load(gl.DotOperandLayout(0, S_LAYOUT, 2))
        if CONFIG.staged != 1:
            thread_barrier()
            release(q_ring, index)
    scoring = scoring_of(call, item, queries_at(PART * SIZES.part_rows + rows, item, SIZES), q_unit, SIZES)
    first_plain, end_plain = unmasked_tiles(call, item, SIZES)
    zeros = gl.full([SIZES.part_rows, SIZES.block_n], 0.0, gl.float32, S_LAYOUT)
    # Split so that each register's column is a constant. Otherwise all of them are kept, and spill.
    in_quad, columns = columns & 6, columns & -7

    last_tile = item.first_tile + item.tiles - 1
    wait_full(k, step)
    trace(call, index, 9 + 10 * PART, SIZES)  # LAB
    scores = warpgroup_mma(q, buffer_of(k, step).permute((1, 0)), zeros, use_acc=False)
    release(k, step)
    scores = to_scores(scores, last_tile * SIZES.block_n + in_quad, columns, call, scoring, SIZES)
    scores = _masked(scores, last_tile * SIZES.block_n + in_quad, columns, call, scoring)
    weights, rescale, row_max, row_sum = fold_scores(scores, filled(rows, float("-inf")), 0.0, scoring, SIZES)
    p = gl.convert_layout(weights.to(DTYPE), P_LAYOUT)
    acc = gl.full([SIZES.part_rows, SIZES.block_d], 0.0, gl.float32, O_LAYOUT)
    _clear_unused(v, step, last_tile, item, SIZES)
    trace(call, index, 10 + 10 * PART, SIZES)  # LAB

    for done in range(1, item.tiles):
        tile = last_tile - done
        wait_full(k, step + 1)
        if CONFIG.turns:
            mbarrier.wait(turns.index(PART), (turn + done - PART) & 1, pred=item.end_row - item.first_row > 64)
        products = warpgroup_mma(q, buffer_of(k, step + 1).permute((1, 0)), zeros, use_acc=False, is_async=True)
        acc = _rescaled(acc, rescale, CONFIG.skip)
        wait_full(v, step)
        sums = warpgroup_mma(p, buffer_of(v, step), acc, is_async=True)
        if CONFIG.turns:
            mbarrier.arrive(turns.index(1 - PART), pred=item.end_row - item.first_row > 64)
        scores = warpgroup_mma_wait(1, deps=[products])
        release(k, step + 1)
        scores = to_scores(scores, tile * SIZES.block_n + in_quad, columns, call, scoring, SIZES)
        if (tile < first_plain) | (tile >= end_plain):
            scores = _masked(scores, tile * SIZES.block_n + in_quad, columns, call, scoring)
        if CONFIG.pin == 2:
            sc = scoring.scale * 1.4426950408889634
            new_max = gl.maximum(row_max, gl.max(scores, 1) * sc)
            shift = gl.where(new_max == float("-inf"), 0.0, new_max)
            rescale = _pinned(gl.exp2(row_max - shift))
            scores = _pinned(scores * sc - shift[:, None])
            row_max = new_max
        else:
            weights, rescale, row_max, row_sum = fold_scores(scores, row_max, row_sum, scoring, SIZES)
        if CONFIG.pin == 1:
            weights, row_sum = _pinned(weights), _pinned(row_sum)
        if CONFIG.pin:
            wait_full(v, step)  # only to end the basic block, or ptxas moves the next wait before the softmax
        acc, p = warpgroup_mma_wait(0, deps=[sums, p])
        release(v, step)
        if CONFIG.pin == 2:
            weights = gl.exp2(scores)
            row_sum = row_sum * rescale + gl.sum(weights, 1)
        p = gl.convert_layout(weights.to(DTYPE), P_LAYOUT)
        step += 1

    trace(call, index, 11 + 10 * PART, SIZES)  # LAB
    if CONFIG.staged != 1 and not CONFIG.q_in_registers:
        release(q_ring, index)
    if call.window_left is not None:  # noqa: SIM102 - only the first is known at compile time
        if item.tiles > 1:
            _clear_unused(v, step, item.first_tile, item, SIZES)
    acc = _rescaled(acc, rescale, CONFIG.skip)
    wait_full(v, step)
    acc = warpgroup_mma(p, buffer_of(v, step), acc)
    release(v, step)
    trace(call, index, 12 + 10 * PART, SIZES)  # LAB
    return SoftmaxState(acc, gl.convert_layout(row_max, O_ROWS), gl.convert_layout(row_sum, O_ROWS))


@gluon.jit
def _store(
    state: SoftmaxState, staging: gl.shared_memory_descriptor, call: Call, item: Item, PART: gl.constexpr, SIZES: gl.constexpr
) -> None:
    FIRST_ROW: gl.constexpr = PART * SIZES.part_rows
    rows, dims = _axes(SIZES.part_rows, SIZES.block_d, accumulator(SIZES.block_d))
    queries = queries_at(FIRST_ROW + rows, item, SIZES)
    if needs_repair(state, queries, dims, SIZES):
        offsets, channels = _axes(4096 // SIZES.block_d // 2, SIZES.block_d, row_major(SIZES.block_d, 8, 4))
        repair(call, item, PART, offsets, channels, SIZES)
    elif item.splits > 1:
        store_partial(state, FIRST_ROW + rows, dims, call, item, SIZES)
    elif SIZES.lab.staged == 0:
        store_rows(finish(state, queries, call), queries, dims, call, SIZES)
    elif SIZES.lab.staged == 2:
        lay: gl.constexpr = gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0]) if False else _quads(SIZES.block_d)
        o = gl.convert_layout(finish(state, queries, call).to(staging.dtype), lay)
        offsets, channels = _axes(SIZES.part_rows, SIZES.block_d, lay)
        store_rows(o, queries_at(FIRST_ROW + offsets, item, SIZES), channels, call, SIZES)
    else:  # through shared memory, for stores of 16 bytes
        staging.store(finish(state, queries, call).to(staging.dtype))
        layout: gl.constexpr = row_major(SIZES.block_d, 8, 4)
        offsets, channels = _axes(SIZES.part_rows, SIZES.block_d, layout)
        thread_barrier()
        store_rows(staging.load(layout), queries_at(FIRST_ROW + offsets, item, SIZES), channels, call, SIZES)


@gluon.jit
def _combine(call: Call, item: Item, PART: gl.constexpr, SIZES: gl.constexpr) -> None:
    """A decoded token has few rows and many splits, and a chunk the reverse."""
    layout: gl.constexpr = row_major(SIZES.block_d, 4, 4)
    if PART == 0 and item.end_row - item.first_row <= _FEW_ROWS:
        offsets, dims = _axes(4, SIZES.block_d, layout)
        combine(call, item, PART, offsets, dims, 16 if SIZES.block_d <= 128 else 8, SIZES)
    else:
        rows, dims = _axes(4096 // SIZES.block_d, SIZES.block_d, layout)
        combine(call, item, PART, rows, dims, 4, SIZES)


@gluon.jit
def consume(
    call: Call, items: Ring, q: Ring, k: Ring, v: Ring, turns, PART: gl.constexpr, SIZES: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    index, step = gl.to_tensor(0), gl.to_tensor(0)
    turn = gl.to_tensor(0)
    item = receive_item(items, index)
    while item.tiles > 0:
        if PART == 0 or item.end_row - item.first_row > PART * SIZES.part_rows:
            trace(call, index, 8 + 10 * PART, SIZES)  # LAB
            expect_splits(call, item, PART)
            wait_full(q, index)
            rows = q.buffers.index(stage_of(q, index) * (SIZES.block_m // SIZES.part_rows) + PART)
            _store(_attend(rows, k, v, step, turns, turn, q, index, call, item, PART, SIZES, CONFIG), rows, call, item, PART, SIZES)
            trace(call, index, 13 + 10 * PART, SIZES)  # LAB
            if CONFIG.staged == 1:
                thread_barrier()
                release(q, index)
            if item.splits > 1:  # noqa: SIM102 - Triton's `and` does not short-circuit
                if arrives_last(call, item, PART):
                    trace(call, index, 14 + 10 * PART, SIZES)  # LAB
                    _combine(call, item, PART, SIZES)
                    trace(call, index, 15 + 10 * PART, SIZES)  # LAB
        else:  # it has no rows, but must keep step: a barrier tells only two phases apart
            wait_full(q, index)
            thread_barrier()
            release(q, index)
            for idle_step in range(step, step + item.tiles):
                wait_full(k, idle_step)
                wait_full(v, idle_step)
                thread_barrier()
                release(k, idle_step)
                release(v, idle_step)
        turn += gl.where(item.end_row - item.first_row > 64, item.tiles - 1, 0)
        index, step = index + 1, step + item.tiles
        item = receive_item(items, index)
