"""The warpgroup that turns each tile into weights: Q·Kᵀ and the online softmax.

It has no accumulator, so its registers hold Q's latent part. That frees shared memory for a third tile, and
halves what Q·Kᵀ reads from there.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from kcli.kernels.common.fp8 import fp16_unit
from kcli.kernels.common.numerics import all_finite, zero_unless_finite
from kcli.kernels.common.softmax import LOG2_E, softmax_finish
from kcli.kernels.paged.decode.epilogue import queries_at
from kcli.kernels.paged.hopper.hints import computed_now, uniform
from kcli.kernels.paged.hopper.layouts import accumulator, as_boxes, axes, row_major
from kcli.kernels.paged.hopper.ring import barrier_of, buffer_of, stage_of, wait_for, wait_free
from kcli.kernels.paged.hopper.softmax import rescaled, subtract_max, thread_sums
from kcli.kernels.paged.mla.call import Call, load_q, with_kv_scale
from kcli.kernels.paged.mla.epilogue import store_lse
from kcli.kernels.paged.mla.hopper.buffers import IN_EACH_WARP, SIDE, TAIL, UNSWIZZLED, Buffers
from kcli.kernels.paged.mla.spans import Cursor, Share, Span, span_at
from kcli.kernels.runtime.compat import reinterpret, thread_barrier

_SCORES = gl.constexpr(accumulator(SIDE.value))
_OPERAND = gl.constexpr(gl.DotOperandLayout(0, _SCORES.value, 2))
_BY_ROW = gl.constexpr(gl.SliceLayout(1, _SCORES.value))
_CLEARED_ROWS = gl.constexpr(32)  # in one step, within the scores' registers


@gluon.jit
def _as_fp16(strips: gl.tuple, scratch: gl.shared_memory_descriptor) -> gl.tuple:
    """See `fp8.as_fp16`. The powers of two are returned in the scores' layout."""
    unit = fp16_unit(strips[0])
    for strip in gl.static_range(1, len(strips)):
        unit = gl.maximum(unit, fp16_unit(strips[strip]))
    converted: gl.tuple = ()
    for strip in gl.static_range(len(strips)):
        converted += ((strips[strip] * (1 / unit)).to(gl.float16),)
    units = reinterpret(scratch, gl.float32, [TAIL // 2, SIDE], UNSWIZZLED).index(0)
    units.store(gl.max(unit, 1))
    thread_barrier()
    return converted, units.load(_BY_ROW)[:, None]


@gluon.jit
def _load_queries(span: Span, call: Call, buffers: Buffers, SIZES: gl.constexpr) -> gl.tuple:
    """Returns the latent channels as operands, but for the tail, and what the products must be scaled by.

    All pass through `q_strip`, since an operand's layout would allow only narrow loads. The rotary ones stay.
    """
    STRIPS: gl.constexpr = SIZES.block_dv // SIDE
    rows, dims = axes(SIDE, SIDE, row_major(SIDE, 8, 4))
    loaded: gl.tuple = ()
    for strip in gl.static_range(STRIPS):
        loaded += (load_q(call, span.sequence, rows, strip * SIDE + dims, False, SIZES),)
    loaded += (load_q(call, span.sequence, rows, dims, True, SIZES),)
    scale = with_kv_scale(call.scale * LOG2_E, call)
    if loaded[0].dtype != buffers.latents.dtype:
        loaded, unit = _as_fp16(loaded, buffers.q_tail)
        scale *= unit
    buffers.q_strip.store(loaded[STRIPS - 1])
    first, second, tail = _last_strip(buffers.q_strip)
    buffers.q_tail.store(tail.load(row_major(TAIL, 8, 4)))
    operands = (first.load(_OPERAND), second.load(_OPERAND))
    for strip in gl.static_range(STRIPS - 2, -1, -1):
        buffers.q_strip.store(loaded[strip])
        operands = (buffers.q_strip.load(_OPERAND),) + operands
    thread_barrier()
    buffers.q_strip.store(loaded[STRIPS])
    fence_async_shared()
    thread_barrier()
    return operands, scale


@gluon.jit
def _last_strip(strip: gl.shared_memory_descriptor) -> gl.tuple:
    """The tail, after the rest in two powers of two."""
    return strip.slice(0, 2 * TAIL, 1), strip.slice(2 * TAIL, TAIL, 1), strip.slice(3 * TAIL, TAIL, 1)


@gluon.jit
def _start_products(q: gl.tuple, buffers: Buffers, step: gl.tensor, SIZES: gl.constexpr) -> gl.tensor:
    STRIPS: gl.constexpr = SIZES.block_dv // SIDE
    strips, first_strip = as_boxes(buffers.latents, SIDE), stage_of(buffers.tiles, step) * STRIPS
    k: gl.tuple = ()
    for strip in gl.static_range(STRIPS - 1):
        k += (strips.index(first_strip + strip),)
    k += _last_strip(strips.index(first_strip + STRIPS - 1)) + (buffer_of(buffers.tiles, step),)
    q += (buffers.q_tail, buffers.q_strip)
    products = gl.full([SIDE, SIDE], 0.0, gl.float32, _SCORES)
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
    rows, columns = axes(SIDE, SIDE, _SCORES)
    position = span.first_position + queries_at(rows, call.tokens, SIZES).token
    # With the lane's offset moved over, each register's column is a constant.
    end, columns = gl.minimum(span.end_key, position + 1)[:, None] - tile * SIDE - (columns & 6), columns & -7
    visible = (columns < end) & (valid_runs >> columns // SIZES.page_run & 1 != 0)
    return gl.where(visible, scores + 0 * scores, float("-inf"))


@gluon.jit
def _lane_sums(weights: gl.tensor) -> gl.tensor:
    """[rows, 4], one number for each thread and row."""
    return gl.sum(thread_sums(weights).reshape(SIDE, 4, 2), 2)


@gluon.jit
def _finish(row_max: gl.tensor, sums: gl.tensor) -> gl.tuple:
    return softmax_finish(
        row_max, gl.convert_layout(gl.sum(sums, 1), _BY_ROW, assert_trivial=True), BASE_2=True
    )


@gluon.jit
def score_tiles(
    call: Call, share: Share, cursor: Cursor, buffers: Buffers, SIZES: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    ALL_RUNS: gl.constexpr = (1 << SIDE // SIZES.page_run) - 1
    step = gl.to_tensor(0)
    while tl.condition(cursor.start < share.end, disable_licm=True):
        span = span_at(cursor, share, call, SIZES)
        q, scale = _load_queries(span, call, buffers, SIZES)
        row_max = gl.full([SIDE], float("-inf"), gl.float32, _BY_ROW)
        sums = _lane_sums(gl.full([SIDE, SIDE], 0.0, gl.float32, _SCORES))
        end_common = (
            gl.minimum(span.end_key, span.first_position + 1) // SIDE
        )  # of tiles that all rows see whole
        for tile in tl.range(span.first_tile, span.end_tile, disable_licm=True):
            wait_for(buffers.tiles.full, step)
            valid_runs = gl.sum(buffers.valid_runs.index(stage_of(buffers.tiles, step)).load(IN_EACH_WARP))
            products = _start_products(q, buffers, step, SIZES)
            if CONFIG.delays_values:
                mbarrier.arrive(barrier_of(buffers.go, step - 1), pred=tile > span.first_tile)
            wait_free(buffers.rescale, step)
            scores, is_spoilt = warpgroup_mma_wait(0, deps=[products]), step < 0
            thread_barrier()  # every warp has read the rotary strip
            if not SIZES.defers_scale:
                scores *= scale
            if uniform((valid_runs != ALL_RUNS) | (tile >= end_common)):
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
                    mbarrier.arrive(barrier_of(buffers.go, step))
            thread_barrier()
            mbarrier.arrive(barrier_of(buffers.rescale.full, step))
            step += 1
        lse = _finish(row_max, sums)[1]
        store_lse(lse, gl.arange(0, SIDE, _BY_ROW), span, span.is_split, call, SIZES)
        cursor = span.following
