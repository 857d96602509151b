"""A consumer warpgroup's main loop, over an item's tiles from the last to the first.

It issues a tile's Q·Kᵀ and the previous tile's P·V together, and finds the maxima while P·V runs. During its
exponentials, the other warpgroup has the tensor cores.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from kcli.kernels.common.fp8 import as_fp16
from kcli.kernels.common.softmax import SoftmaxState
from kcli.kernels.paged.prefill.call import Call, filled
from kcli.kernels.paged.prefill.hopper.layouts import BOX_COLUMNS, accumulator, as_boxes, axes, row_major
from kcli.kernels.paged.prefill.hopper.ring import Ring, buffer_of, release, stage_of, wait_full
from kcli.kernels.paged.prefill.hopper.softmax import (
    add_weights,
    computed_now,
    rescaled,
    subtract_max,
    thread_sums,
)
from kcli.kernels.paged.prefill.item import Item, queries_at, unmasked_tiles
from kcli.kernels.paged.prefill.scores import Scoring, deferred_scale, is_visible, scoring_of, to_scores
from kcli.kernels.runtime.compat import reinterpret, thread_barrier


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


@gluon.jit
def _convert_in_place(q: gl.shared_memory_descriptor, LAYOUT: gl.constexpr) -> gl.tuple:
    """See `as_fp16`."""
    scaled, unit = as_fp16(q.load(LAYOUT))
    thread_barrier()
    converted = reinterpret(q, gl.float16, q.shape, q.layout)
    converted.store(scaled)
    fence_async_shared()
    thread_barrier()
    return converted, unit


@gluon.jit
def _scores(
    products: gl.tensor,
    tile: gl.tensor,
    is_edge: gl.tensor,
    call: Call,
    scoring: Scoring,
    SIZES: gl.constexpr,
) -> gl.tensor:
    columns = axes(SIZES.part_rows, SIZES.block_n, accumulator(SIZES.block_n))[1]
    # With the lane's offset moved over, each register's column is a constant. Otherwise they spill.
    first_key, columns = tile * SIZES.block_n + (columns & 6), columns & -7
    scores = to_scores(products, first_key, columns, call, scoring, SIZES)
    if is_edge:
        scores = gl.where(is_visible(first_key, columns, call, scoring), scores, float("-inf"))
    return scores


@gluon.jit
def attend(
    q: gl.shared_memory_descriptor,
    k: Ring,
    v: Ring,
    step: gl.tensor,
    call: Call,
    item: Item,
    PART: gl.constexpr,
    SIZES: gl.constexpr,
) -> SoftmaxState:
    """`step` is that of the item's first K and V in their rings."""
    S_LAYOUT: gl.constexpr = accumulator(SIZES.block_n)
    O_LAYOUT: gl.constexpr = accumulator(SIZES.block_d)
    P_LAYOUT: gl.constexpr = gl.DotOperandLayout(0, O_LAYOUT, 2)
    DTYPE: gl.constexpr = v.buffers.dtype
    q_unit = 1.0
    if q.dtype != DTYPE:
        q, q_unit = _convert_in_place(q, S_LAYOUT)
    rows = gl.arange(0, SIZES.part_rows, gl.SliceLayout(1, S_LAYOUT))
    scoring = scoring_of(call, item, queries_at(PART * SIZES.part_rows + rows, item, SIZES), q_unit, SIZES)
    scale, last_tile = deferred_scale(scoring, SIZES), item.first_tile + item.tiles - 1
    first_unmasked, end_unmasked = unmasked_tiles(call, item, SIZES)
    unused = gl.full([SIZES.part_rows, SIZES.block_n], 0.0, gl.float32, S_LAYOUT)
    acc = gl.full([SIZES.part_rows, SIZES.block_d], 0.0, gl.float32, O_LAYOUT)

    wait_full(k, step)
    scores = warpgroup_mma(q, buffer_of(k, step).permute((1, 0)), unused, use_acc=False)
    release(k, step)
    scores = _scores(scores, last_tile, True, call, scoring, SIZES)
    scores, rescale, row_max = subtract_max(scores, filled(rows, float("-inf")), scale)
    weights = gl.exp2(scores)
    row_sums, p = thread_sums(weights), gl.convert_layout(weights.to(DTYPE), P_LAYOUT)
    _clear_unused(v, step, last_tile, item, SIZES)

    for done in range(1, item.tiles):
        tile = last_tile - done
        wait_full(k, step + 1)
        products = warpgroup_mma(
            q, buffer_of(k, step + 1).permute((1, 0)), unused, use_acc=False, is_async=True
        )
        acc = rescaled(acc, rescale)
        wait_full(v, step)
        sums = warpgroup_mma(p, buffer_of(v, step), acc, is_async=True)
        scores = warpgroup_mma_wait(1, deps=[products])
        scores = _scores(scores, tile, (tile < first_unmasked) | (tile >= end_unmasked), call, scoring, SIZES)
        scores, rescale, row_max = subtract_max(scores, row_max, scale)
        scores, rescale = computed_now(scores), computed_now(rescale)
        wait_full(v, step)  # only to end the basic block, or ptxas moves the next wait above the maxima
        acc, p = warpgroup_mma_wait(0, deps=[sums, p])
        release(k, step + 1)
        release(v, step)
        weights = gl.exp2(scores)
        row_sums, p = add_weights(row_sums, rescale, weights), gl.convert_layout(weights.to(DTYPE), P_LAYOUT)
        step += 1

    if call.window_left is not None:  # noqa: SIM102 - only the first is known at compile time
        if item.tiles > 1:
            _clear_unused(v, step, item.first_tile, item, SIZES)
    acc = rescaled(acc, rescale)
    wait_full(v, step)
    acc = warpgroup_mma(p, buffer_of(v, step), acc)
    release(v, step)
    O_ROWS: gl.constexpr = gl.SliceLayout(1, O_LAYOUT)
    return SoftmaxState(
        acc, gl.convert_layout(row_max, O_ROWS), gl.convert_layout(gl.sum(row_sums, 1), O_ROWS)
    )
