"""Loading the tiles by TMA. The loads run up to three tiles ahead, also from one sequence into the next."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from kcli.kernels.common.hopper.ring import barrier_of, stage_of, wait_for
from kcli.kernels.paged.gather import in_cache, load_page_ids
from kcli.kernels.paged.mla.call import Call
from kcli.kernels.paged.mla.hopper.buffers import HALVES, IN_EACH_WARP, SIDE, STAGES, Buffers
from kcli.kernels.paged.mla.hopper.convert import loaded_at
from kcli.kernels.paged.mla.spans import Cursor, Span, TileRange, span_at, table_of
from kcli.kernels.runtime.compat import reinterpret, thread_barrier, tma_load


class Cache(NamedTuple):
    latent: tma.tensor_descriptor  # [pages, strips, S, SIDE]
    rotary: tma.tensor_descriptor  # [pages, 1, S, width]


class Pending(NamedTuple):
    """The next tile to load."""

    span: Span
    tile: gl.tensor
    pages: gl.tensor  # lane n has that of the tile's nth run, or −1 past the sequence's end


@gluon.jit
def _pending(span: Span, tile: gl.tensor, call: Call, SIZES: gl.constexpr) -> Pending:
    offsets = gl.arange(0, 32, IN_EACH_WARP) * SIZES.page_run
    end_key = gl.where(offsets < SIDE, span.end_key, 0)
    return Pending(
        span, tile, load_page_ids(table_of(span, call), tile * SIDE + offsets, end_key, SIZES.page_size)
    )


@gluon.jit
def first_pending(cursor: Cursor, tile_range: TileRange, call: Call, SIZES: gl.constexpr) -> Pending:
    span = span_at(cursor, tile_range, call, SIZES)
    return _pending(span, span.first_tile, call, SIZES)  # type: ignore[no-any-return]


@gluon.jit
def _as_tma_boxes(
    places: gl.shared_memory_descriptor, source: tma.tensor_descriptor
) -> gl.shared_memory_descriptor:
    STRIPS: gl.constexpr = source.block_shape[1]
    ROWS: gl.constexpr = source.block_shape[2]
    COLUMNS: gl.constexpr = source.block_shape[3]
    BOXES: gl.constexpr = places.shape[0] * places.shape[1] * places.shape[2] // (STRIPS * ROWS * COLUMNS)
    return reinterpret(places, source.dtype, [BOXES, 1, STRIPS, ROWS, COLUMNS], source.layout)


@gluon.jit
def load_tile(
    pending: Pending,
    step: gl.tensor,
    tile_range: TileRange,
    call: Call,
    buffers: Buffers,
    cache: Cache,
    SIZES: gl.constexpr,
    CONFIG: gl.constexpr,
) -> Pending:
    """Into the step's stage, which must be free. For page −1, and past a row's end, TMA writes zeros."""
    RUNS: gl.constexpr = SIDE // SIZES.page_run
    STRIPS: gl.constexpr = SIZES.block_dv // HALVES // SIDE  # in a half
    BOX_STRIPS: gl.constexpr = cache.latent.block_shape[1]
    COLUMNS: gl.constexpr = cache.latent.block_shape[3]  # of 16 bits, in a strip as it is stored
    latents, rotary = (
        _as_tma_boxes(buffers.latents, cache.latent),
        _as_tma_boxes(buffers.tiles.buffers, cache.rotary),
    )
    span, tile, lanes = pending.span, pending.tile, gl.arange(0, 32, IN_EACH_WARP)
    stage, loaded = stage_of(buffers.tiles, step), barrier_of(buffers.loaded, step)
    pages = gl.where(in_cache(pending.pages, call.pages), pending.pages, -1).to(gl.int32)
    valid_runs = gl.sum(gl.where(pages >= 0, 1 << lanes, 0))
    buffers.valid_runs.index(stage).store(gl.full([1], valid_runs, gl.int32, IN_EACH_WARP))
    if CONFIG.tiles_in_flight < STAGES:
        wait_for(buffers.loaded, step - CONFIG.tiles_in_flight, step >= CONFIG.tiles_in_flight)
    thread_barrier()
    mbarrier.expect(loaded, (HALVES * STRIPS + 1) * SIDE * COLUMNS * 2)
    for run in range(RUNS):
        page = gl.sum(gl.where(lanes == run, pages, 0))
        slot = ((tile * SIDE + run * SIZES.page_run).to(gl.uint32) % SIZES.page_size).to(gl.int32)
        for strip in gl.static_range(0, HALVES * STRIPS, BOX_STRIPS):
            box = loaded_at(stage * HALVES + strip // STRIPS, strip % STRIPS, STRIPS, SIZES) // BOX_STRIPS
            tma_load(cache.latent, [page, strip, slot, 0], loaded, latents.index(box * RUNS + run))
        box = loaded_at(stage, 0, 1, SIZES)
        tma_load(
            cache.rotary, [page, 0, slot, HALVES * STRIPS * COLUMNS], loaded, rotary.index(box * RUNS + run)
        )
    tile += 1
    if (tile == span.end_tile) & (span.following.start < tile_range.end):
        span = span_at(span.following, tile_range, call, SIZES)
        tile = span.first_tile
    return _pending(span, tile, call, SIZES)  # type: ignore[no-any-return]
