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
from kcli.kernels.common.softmax import LOG2_E, softmax_finish, softmax_step
from kcli.kernels.paged.decode.epilogue import queries_at
from kcli.kernels.paged.hopper.hints import computed_now, uniform
from kcli.kernels.paged.hopper.layouts import accumulator, as_boxes, axes, row_major
from kcli.kernels.paged.hopper.ring import barrier_of, buffer_of, stage_of, wait_for, wait_free
from kcli.kernels.paged.mla.call import Call, load_q, with_kv_scale
from kcli.kernels.paged.mla.epilogue import store_lse
from kcli.kernels.paged.mla.hopper.buffers import IN_EACH_WARP, SIDE, TAIL, UNSWIZZLED, Buffers
from kcli.kernels.paged.mla.spans import Cursor, Share, Span, span_at
from kcli.kernels.runtime.compat import reinterpret, thread_barrier

_SCORES = gl.constexpr(accumulator(SIDE.value))
_OPERAND = gl.constexpr(gl.DotOperandLayout(0, _SCORES.value, 2))
_PIECES_LEFT = gl.constexpr(5)  # of Q·Kᵀ, when the previous tile's P·V may start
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
    return converted, units.load(gl.SliceLayout(1, _SCORES))[:, None]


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
    operands: gl.tuple = ()
    for strip in gl.static_range(STRIPS - 1):
        buffers.q_strip.store(loaded[strip])
        operands += (buffers.q_strip.load(_OPERAND),)
    buffers.q_strip.store(loaded[STRIPS - 1])
    first, second, tail = _last_strip(buffers.q_strip)
    operands += (first.load(_OPERAND), second.load(_OPERAND))
    buffers.q_tail.store(tail.load(row_major(TAIL, 8, 4)))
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
def _products(
    q: gl.tuple,
    buffers: Buffers,
    step: gl.tensor,
    is_first: gl.tensor,
    CONFIG: gl.constexpr,
    SIZES: gl.constexpr,
) -> gl.tensor:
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
    if CONFIG.delays_values:
        warpgroup_mma_wait(_PIECES_LEFT, deps=[gl.full([SIDE], 0.0, gl.float32, gl.SliceLayout(1, _SCORES))])
        mbarrier.arrive(barrier_of(buffers.go, step - 1), pred=not is_first)
    return warpgroup_mma_wait(0, deps=[products])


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
    scores: gl.tensor,
    tile: gl.tensor,
    span: Span,
    call: Call,
    buffers: Buffers,
    step: gl.tensor,
    SIZES: gl.constexpr,
) -> gl.tensor:
    ALL_RUNS: gl.constexpr = (1 << SIDE // SIZES.page_run) - 1
    valid_runs = gl.sum(buffers.valid_runs.index(stage_of(buffers.tiles, step)).load(IN_EACH_WARP))
    end_common = gl.minimum(span.end_key, span.first_position + 1)
    is_spoilt = step < 0
    if uniform((valid_runs != ALL_RUNS) | ((tile + 1) * SIDE > end_common)):
        is_spoilt = uniform(not all_finite(scores))  # a value is part of its key, so it shows in the scores
        rows, columns = axes(SIDE, SIDE, _SCORES)
        position = span.first_position + queries_at(rows, call.tokens, SIZES).token
        # With the lane's offset moved over, each register's column is a constant.
        end = gl.minimum(span.end_key, position + 1)[:, None] - tile * SIDE - (columns & 6)
        visible = (columns & -7 < end) & (valid_runs >> (columns & -7) // SIZES.page_run & 1 != 0)
        scores = gl.where(visible, scores + 0 * scores, float("-inf"))
    return scores, is_spoilt


@gluon.jit
def score_tiles(
    call: Call,
    share: Share,
    cursor: Cursor,
    buffers: Buffers,
    SIZES: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    step = gl.to_tensor(0)
    while tl.condition(cursor.start < share.end, disable_licm=True):
        span = span_at(cursor, share, call, SIZES)
        q, scale = _load_queries(span, call, buffers, SIZES)
        row_max = gl.full([SIDE], float("-inf"), gl.float32, gl.SliceLayout(1, _SCORES))
        row_sum = gl.zeros_like(row_max)
        for tile in tl.range(span.first_tile, span.end_tile, disable_licm=True):
            wait_for(buffers.tiles.full, step)
            scores = _products(q, buffers, step, tile == span.first_tile, CONFIG, SIZES) * scale
            scores, is_spoilt = _masked(scores, tile, span, call, buffers, step, SIZES)
            weights, rescale, row_max, row_sum = softmax_step(scores, row_max, row_sum, BASE_2=True)
            wait_free(buffers.rescale, step)
            thread_barrier()  # every warp has read the rotary strip
            buffer_of(buffers.tiles, step).store(weights.to(buffers.latents.dtype))
            buffer_of(buffers.rescale, step).store(rescale)
            if is_spoilt:
                _clear_non_finite(buffers, step, SIZES)
            if tile == span.end_tile - 1:
                buffers.normaliser.store(softmax_finish(row_max, row_sum)[0])
            fence_async_shared()
            thread_barrier()
            mbarrier.arrive(barrier_of(buffers.rescale.full, step))
            if CONFIG.delays_values:
                mbarrier.arrive(barrier_of(buffers.go, step), pred=tile == span.end_tile - 1)
            step += 1
        lse = softmax_finish(row_max, row_sum, BASE_2=True)[1]
        store_lse(
            lse,
            gl.arange(0, SIDE, gl.SliceLayout(1, _SCORES)),
            span,
            span.is_split,
            call,
            SIZES,
        )
        cursor = span.following
