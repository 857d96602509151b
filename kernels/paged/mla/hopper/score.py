"""The warpgroup that turns each tile into weights: Q·Kᵀ and the online softmax.

It has no accumulator, so its registers hold Q's latent part. That frees shared memory for a third tile, and
halves what Q·Kᵀ reads from there.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from kcli.kernels.common.hopper.hints import computed_now, uniform
from kcli.kernels.common.hopper.layouts import as_boxes, axes, row_major, split_columns
from kcli.kernels.common.hopper.ring import barrier_of, buffer_of, stage_of, wait_for, wait_free
from kcli.kernels.common.hopper.softmax import rescaled, subtract_max, thread_sums
from kcli.kernels.common.numerics import all_finite, zero_unless_finite
from kcli.kernels.common.softmax import softmax_finish
from kcli.kernels.paged.decode.epilogue import queries_at
from kcli.kernels.paged.mla.call import Call
from kcli.kernels.paged.mla.epilogue import store_lse
from kcli.kernels.paged.mla.hopper.buffers import IN_EACH_WARP, SIDE, TAIL, Buffers
from kcli.kernels.paged.mla.hopper.queries import BY_ROW, SCORES, load_queries
from kcli.kernels.paged.mla.spans import Cursor, Span, TileRange, span_at
from kcli.kernels.runtime.compat import thread_barrier

_CLEARED_ROWS = gl.constexpr(32)  # in one step, within the scores' registers


@gluon.jit
def _start_products(q: gl.tuple, buffers: Buffers, step: gl.tensor, SIZES: gl.constexpr) -> gl.tensor:
    STRIPS: gl.constexpr = SIZES.block_dv // SIDE
    strips, first_strip = as_boxes(buffers.latents, SIDE), stage_of(buffers.tiles, step) * STRIPS
    k: gl.tuple = ()
    k += (buffer_of(buffers.tiles, step),)
    for strip in gl.static_range(STRIPS - 1):
        k += (strips.index(first_strip + strip),)
    last = strips.index(first_strip + STRIPS - 1)
    k += (last.slice(0, 2 * TAIL, 1), last.slice(2 * TAIL, TAIL, 1), last.slice(3 * TAIL, TAIL, 1))
    q = (buffers.q_rotary,) + q + (buffers.q_tail,)
    products = gl.full([SIDE, SIDE], 0.0, gl.float32, SCORES)
    for piece in gl.static_range(len(q)):
        products = warpgroup_mma(
            q[piece], k[piece].permute((1, 0)), products, use_acc=piece > 0, is_async=True
        )
    return products


@gluon.jit
def _clear_non_finite(buffers: Buffers, step: gl.tensor, SIZES: gl.constexpr) -> None:
    """0 · NaN is NaN, so such a value must go. A row that sees it gets NaN through its score instead."""
    BOXES: gl.constexpr = SIZES.block_dv // _CLEARED_ROWS
    boxes = as_boxes(buffers.latents, _CLEARED_ROWS)
    index = gl.to_tensor(0)
    while computed_now(index) < BOXES:  # or LLVM would unroll it
        box = boxes.index(stage_of(buffers.tiles, step) * BOXES + index)
        box.store(zero_unless_finite(box.load(row_major(SIDE, 8, 4))))
        index += 1


@gluon.jit
def _masked(
    scores: gl.tensor, tile: gl.tensor, valid_runs: gl.tensor, span: Span, call: Call, SIZES: gl.constexpr
) -> gl.tensor:
    rows, columns = axes(SIDE, SIDE, SCORES)
    position = span.first_position + queries_at(rows, call.tokens, SIZES).token
    lane, columns = split_columns(columns)
    end = gl.minimum(span.end_key, position + 1)[:, None] - tile * SIDE - lane
    visible = (columns < end) & (valid_runs >> columns // SIZES.page_run & 1 != 0)
    return gl.where(visible, scores + 0 * scores, float("-inf"))


@gluon.jit
def _lane_sums(weights: gl.tensor) -> gl.tensor:
    """[rows, 4], one number for each thread and row."""
    return gl.sum(thread_sums(weights).reshape(SIDE, 4, 2), 2)


@gluon.jit
def _finish(row_max: gl.tensor, sums: gl.tensor) -> gl.tuple:
    return softmax_finish(
        row_max, gl.convert_layout(gl.sum(sums, 1), BY_ROW, assert_trivial=True), BASE_2=True
    )


@gluon.jit
def score_tiles(
    call: Call,
    tile_range: TileRange,
    cursor: Cursor,
    buffers: Buffers,
    SIZES: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    ALL_RUNS: gl.constexpr = (1 << SIDE // SIZES.page_run) - 1
    step = gl.to_tensor(0)
    while tl.condition(cursor.start < tile_range.end, disable_licm=True):
        span = span_at(cursor, tile_range, call, SIZES)
        q, scale = load_queries(span, call, buffers, SIZES)
        row_max = gl.full([SIDE], float("-inf"), gl.float32, BY_ROW)
        sums = _lane_sums(gl.full([SIDE, SIDE], 0.0, gl.float32, SCORES))
        end_unmasked = gl.minimum(span.end_key, span.first_position + 1) // SIDE
        for tile in tl.range(span.first_tile, span.end_tile, disable_licm=True):
            wait_for(buffers.tiles.full, step)
            valid_runs = gl.sum(buffers.valid_runs.index(stage_of(buffers.tiles, step)).load(IN_EACH_WARP))
            products = _start_products(q, buffers, step, SIZES)
            if CONFIG.delays_values:
                mbarrier.arrive(barrier_of(buffers.delays, step - 1), pred=tile > span.first_tile)
            wait_free(buffers.rescale, step)
            scores, is_spoilt = warpgroup_mma_wait(0, deps=[products]), step < 0
            thread_barrier()  # every warp has read the rotary strip
            if not SIZES.defers_scale:
                scores *= scale
            if uniform((valid_runs != ALL_RUNS) | (tile >= end_unmasked)):
                is_spoilt = uniform(not all_finite(scores))  # a value is part of its key, so it shows here
                scores = _masked(scores, tile, valid_runs, span, call, SIZES)
            scores, rescale, row_max = subtract_max(scores, row_max, scale if SIZES.defers_scale else 1.0)
            weights = gl.exp2(scores)
            sums = rescaled(sums, rescale) + _lane_sums(weights)
            buffer_of(buffers.tiles, step).store(weights.to(buffers.latents.dtype))
            buffer_of(buffers.rescale, step).store(rescale)
            if is_spoilt:
                _clear_non_finite(buffers, step, SIZES)
            if tile == span.end_tile - 1:
                buffers.normaliser.store(_finish(row_max, sums)[0])
                if CONFIG.delays_values:
                    mbarrier.arrive(barrier_of(buffers.delays, step))
            thread_barrier()
            mbarrier.arrive(barrier_of(buffers.rescale.full, step))
            step += 1
        lse = _finish(row_max, sums)[1]
        store_lse(lse, gl.arange(0, SIDE, BY_ROW), span, span.is_split, call, SIZES)
        cursor = span.following
