"""One step of a consumer warpgroup's main loop, which takes an item's tiles from the last to the first.

A step issues its tile's Q·Kᵀ and the previous tile's P·V together, and finds the maxima while P·V runs.
During its exponentials, the other warpgroup has the tensor cores.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from kcli.kernels.common.hopper.hints import computed_now, opaque, packed, unpacked
from kcli.kernels.common.hopper.layouts import (
    BOX_COLUMNS,
    accumulator,
    axes,
    pieces_of,
    row_major,
    split_columns,
)
from kcli.kernels.common.hopper.ring import Ring, buffer_of, release, stage_of, wait_for
from kcli.kernels.common.hopper.softmax import (
    finish_weights,
    rescaled,
    start_weights,
    subtract_max,
    thread_sums,
)
from kcli.kernels.common.softmax import SoftmaxState
from kcli.kernels.paged.prefill.call import Call
from kcli.kernels.paged.prefill.item import Item, unmasked_tiles
from kcli.kernels.paged.prefill.scores import Scoring, deferred_scale, is_visible, to_scores
from kcli.kernels.runtime.compat import reinterpret, thread_barrier


@gluon.jit
def _clear_unused(v: Ring, step: gl.tensor, tile: gl.tensor, item: Item, SIZES: gl.constexpr) -> None:
    """TMA loads a page's unused slots too, and 0 · NaN is NaN. Both warpgroups write the same bits."""
    ROWS: gl.constexpr = 32
    STEPS: gl.constexpr = SIZES.block_n // ROWS  # for one strip
    BOXES: gl.constexpr = STEPS * SIZES.block_dv // BOX_COLUMNS
    PAIRS: gl.constexpr = BOX_COLUMNS // 2
    layout: gl.constexpr = row_major(PAIRS, 4, 4)
    boxes = reinterpret(
        v.buffers, gl.int32, [v.buffers.shape[0] * BOXES, ROWS, PAIRS], gl.NVMMASharedLayout(128, 32)
    )
    first, end = item.first_key - tile * SIZES.block_n, item.end_key - tile * SIZES.block_n
    if ((first > 0) | (end < SIZES.block_n)) & (item.tiles > 0):
        wait_for(v.full, step)
        for index in range(opaque(BOXES)):
            rows = index % STEPS * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
            box = boxes.index(stage_of(v, step) * BOXES + index)
            box.store(gl.where((rows >= first) & (rows < end), box.load(layout), 0))
        fence_async_shared()
        thread_barrier()


@gluon.jit
def _scores(
    products: gl.tensor,
    tile: gl.tensor,
    call: Call,
    item: Item,
    scoring: Scoring,
    SIZES: gl.constexpr,
) -> gl.tensor:
    lane, columns = split_columns(axes(SIZES.part_rows, SIZES.block_n, accumulator(SIZES.block_n))[1])
    first_key = tile * SIZES.block_n + lane
    scores = to_scores(products, first_key, columns, call, scoring, SIZES)
    first_unmasked, end_unmasked = unmasked_tiles(call, item, SIZES)
    if (tile < first_unmasked) | (tile >= end_unmasked):
        scores = gl.where(is_visible(first_key, columns, call, scoring), scores, float("-inf"))
    return scores


class Progress(NamedTuple):
    """What one step leaves to the next. `acc` is rescaled, but still lacks the tile's P·V."""

    weights: gl.tensor  # P, see `packed`
    row_max: gl.tensor
    acc: gl.tensor
    sums: gl.tensor  # see `thread_sums`


@gluon.jit
def no_progress(DTYPE: gl.constexpr, SIZES: gl.constexpr) -> Progress:
    zeros = gl.full([SIZES.part_rows, SIZES.block_n], 0.0, gl.float32, accumulator(SIZES.block_n))
    ones = gl.full([SIZES.part_rows], 1.0, gl.float32, gl.SliceLayout(1, accumulator(SIZES.block_n)))
    acc = gl.full([SIZES.part_rows, SIZES.block_dv], 0.0, gl.float32, accumulator(SIZES.block_dv))
    return Progress(packed(zeros.to(DTYPE)), ones, acc, thread_sums(zeros))


@gluon.jit
def attend_tile(
    last: Progress,
    q: gl.tuple,  # see `pieces_of`
    k: Ring,
    v: Ring,
    first_step: gl.tensor,
    done: gl.tensor,
    call: Call,
    item: Item,
    scoring: Scoring,
    SIZES: gl.constexpr,
) -> Progress:
    """One step, after `done` of the item's tiles. The first leaves the previous item's `acc` whole."""
    step, tile = first_step + done, item.first_tile + item.tiles - 1 - done
    # Before the first V and after the last K, the product goes unused, so any loaded tile will do.
    k_step, v_step = step - (item.tiles == 0).to(gl.int32), gl.maximum(step - 1, 0)
    p = gl.convert_layout(
        unpacked(last.weights, v.buffers.dtype), gl.DotOperandLayout(0, accumulator(SIZES.block_dv), 2)
    )
    products = gl.full([SIZES.part_rows, SIZES.block_n], 0.0, gl.float32, accumulator(SIZES.block_n))
    wait_for(k.full, k_step)
    keys = pieces_of(k.buffers, stage_of(k, k_step), SIZES.qk_columns)
    for piece in gl.static_range(len(q)):
        products = warpgroup_mma(
            q[piece], keys[piece].permute((1, 0)), products, use_acc=piece > 0, is_async=True
        )
    wait_for(v.full, v_step)
    acc = warpgroup_mma(p, buffer_of(v, v_step), last.acc, is_async=True)

    products = warpgroup_mma_wait(1, deps=[products])
    scores = _scores(products, tile, call, item, scoring, SIZES)
    row_max = gl.where(done == 0, float("-inf"), last.row_max)
    scores, rescale, row_max = subtract_max(scores, row_max, deferred_scale(call, scoring, SIZES))
    scores, rescale = start_weights(scores), computed_now(gl.where(done == 0, 1.0, rescale))
    _clear_unused(v, step, tile, item, SIZES)  # its branch also keeps ptxas from moving the next wait up
    acc, p = warpgroup_mma_wait(0, deps=[acc, p])
    release(k, step)

    weights = finish_weights(scores)
    sums = gl.where(done == 0, 0.0, rescaled(last.sums, rescale)) + thread_sums(weights)
    pairs = computed_now(packed(weights.to(v.buffers.dtype)))
    return Progress(pairs, row_max, rescaled(acc, rescale), computed_now(sums))


@gluon.jit
def finished_state(before: Progress, after: Progress) -> SoftmaxState:
    """The previous item's, from both sides of an item's first step."""
    ROWS: gl.constexpr = gl.SliceLayout(1, after.acc.type.layout)
    row_sum = gl.sum(before.sums, 1)
    return SoftmaxState(after.acc, gl.convert_layout(before.row_max, ROWS), gl.convert_layout(row_sum, ROWS))


@gluon.jit
def with_empty_acc(progress: Progress) -> Progress:
    zeros = computed_now(gl.zeros_like(progress.acc))  # or the old one keeps its registers through the store
    return Progress(progress.weights, progress.row_max, zeros, progress.sums)
