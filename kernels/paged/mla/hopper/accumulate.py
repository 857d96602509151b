"""A warpgroup that adds up P·V for half the channels, and stores them. One also loads the tiles."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from kcli.kernels.common.hopper.hints import computed_now
from kcli.kernels.common.hopper.layouts import accumulator, as_boxes, axes, row_major
from kcli.kernels.common.hopper.ring import buffer_of, release, stage_of, wait_for
from kcli.kernels.paged.mla.call import Call
from kcli.kernels.paged.mla.epilogue import as_output, store_partial, store_rows
from kcli.kernels.paged.mla.hopper.buffers import HALVES, SIDE, STAGES, Buffers
from kcli.kernels.paged.mla.hopper.convert import convert_tile
from kcli.kernels.paged.mla.hopper.load import Cache, first_pending, load_tile
from kcli.kernels.paged.mla.spans import Cursor, Span, TileRange, span_at
from kcli.kernels.runtime.compat import reinterpret, thread_barrier

_LOADING_HALF = gl.constexpr(1)


@gluon.jit
def _store(
    out: gl.tensor,
    span: Span,
    call: Call,
    buffers: Buffers,
    stage: gl.tensor,
    HALF: gl.constexpr,
    SIZES: gl.constexpr,
) -> None:
    """`stage` is that of the span's last tile, which has not been released."""
    WIDTH: gl.constexpr = out.shape[1]
    if call.pointers.workspace is not None and span.is_split:
        rows, dims = axes(SIDE, WIDTH, accumulator(WIDTH, WIDTH))
        store_partial(out, rows, HALF * WIDTH + dims, span, call, SIZES)
    else:
        # Through the spent values' place, so that each store fills whole cache lines.
        halves = reinterpret(
            buffers.latents, call.pointers.out.dtype.element_ty, buffers.latents.shape, buffers.latents.layout
        )
        halves.index(stage * HALVES + HALF).store(as_output(out, call))
        thread_barrier()
        layout: gl.constexpr = row_major(SIDE, 8, 4)
        strips, first_strip = as_boxes(halves, SIDE), stage * (SIZES.block_dv // SIDE)
        pieces: gl.tuple = ()
        for strip in gl.static_range(WIDTH // SIDE):
            pieces += (strips.index(first_strip + HALF * WIDTH // SIDE + strip).load(layout),)
        fence_async_shared()
        offsets, channels = axes(SIDE, SIDE, layout)
        for strip in gl.static_range(WIDTH // SIDE):
            store_rows(pieces[strip], offsets, HALF * WIDTH + strip * SIDE + channels, span, call, SIZES)


@gluon.jit
def accumulate(
    call: Call,
    tile_range: TileRange,
    cursor: Cursor,
    buffers: Buffers,
    cache: Cache,
    HALF: gl.constexpr,
    SIZES: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    WIDTH: gl.constexpr = SIZES.block_dv // HALVES
    layout: gl.constexpr = accumulator(WIDTH, WIDTH)
    by_row: gl.constexpr = gl.SliceLayout(1, layout)
    steps, first_step = tile_range.end - tile_range.begin, gl.to_tensor(0)
    if HALF == _LOADING_HALF:
        pending = first_pending(cursor, tile_range, call, SIZES)
        for step in range(gl.minimum(steps, STAGES)):
            pending = load_tile(pending, step, tile_range, call, buffers, cache, SIZES, CONFIG)
    if SIZES.fp8 is not None:
        for step in range(gl.minimum(steps, STAGES - 1)):
            convert_tile(buffers, step, HALF, SIZES)
    while tl.condition(cursor.start < tile_range.end, disable_licm=True):
        span = span_at(cursor, tile_range, call, SIZES)
        acc = gl.full([SIDE, WIDTH], 0.0, gl.float32, layout)
        end_step = first_step + span.end_tile - span.first_tile
        for step in tl.range(first_step, end_step, disable_licm=True):
            stage = stage_of(buffers.tiles, step)
            wait_for(buffers.rescale.full, step)
            rescale = buffer_of(buffers.rescale, step).load(by_row)
            normaliser = buffers.normaliser.load(by_row)
            fence_async_shared()  # for P: here, since the warpgroup that wrote it sets the pace
            thread_barrier()
            release(buffers.rescale, step)
            acc *= rescale[:, None]
            if CONFIG.delays_values:
                wait_for(buffers.delays, step)
            values = buffers.latents.index(stage * HALVES + HALF)
            acc = warpgroup_mma(buffer_of(buffers.tiles, step), values, acc, is_async=True)
            acc = warpgroup_mma_wait(0, deps=[acc])
            thread_barrier()
            if step == end_step - 1:
                _store(
                    acc * normaliser[:, None],
                    span_at(cursor, tile_range, call, SIZES),
                    call,
                    buffers,
                    stage,
                    HALF,
                    SIZES,
                )
                acc = computed_now(gl.zeros_like(acc))  # or it keeps its registers through the store
                thread_barrier()
            if HALF != _LOADING_HALF:
                release(buffers.tiles, step)
            elif step + STAGES < steps:
                wait_for(buffers.tiles.done, step)
                pending = load_tile(pending, step + STAGES, tile_range, call, buffers, cache, SIZES, CONFIG)
            if SIZES.fp8 is not None and step + STAGES - 1 < steps:
                convert_tile(buffers, step + STAGES - 1, HALF, SIZES)
        cursor, first_step = span.following, end_step
