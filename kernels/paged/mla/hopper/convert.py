"""An fp8 tile is loaded into the second half of its place, and converted there to fp16, strip by strip."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kcli.kernels.common.hopper.fp8 import from_pairs
from kcli.kernels.common.hopper.layouts import as_boxes, row_major, swizzled
from kcli.kernels.common.hopper.ring import publish, stage_of, wait_for
from kcli.kernels.paged.mla.hopper.buffers import HALVES, SIDE, Buffers
from kcli.kernels.runtime.compat import reinterpret, thread_barrier

_PAIRS = gl.constexpr(SIDE // 2)  # in a row of a strip: fp8 is loaded as if it were fp16


@gluon.jit
def loaded_at(place: gl.tensor, strip: gl.constexpr, STRIPS: gl.constexpr, SIZES: gl.constexpr) -> gl.tensor:
    """Where TMA puts a strip of one of several places of STRIPS each. The unit is a strip as it is stored."""
    return place * STRIPS + strip if SIZES.fp8 is None else (2 * place + 1) * STRIPS + strip


@gluon.jit
def _convert(places: gl.shared_memory_descriptor, place: gl.tensor, SIZES: gl.constexpr) -> None:
    STRIPS: gl.constexpr = places.shape[2] // SIDE
    stored = reinterpret(places, gl.float16, [2 * places.shape[0] * STRIPS, SIDE, _PAIRS], swizzled(_PAIRS))
    for strip in gl.static_range(STRIPS):
        pairs = stored.index(loaded_at(place, strip, STRIPS, SIZES)).load(row_major(_PAIRS, 4, 4))
        if strip >= STRIPS // 2:  # from here on, it overwrites sources
            thread_barrier()
        as_boxes(places, SIDE).index(place * STRIPS + strip).store(from_pairs(pairs, SIZES.fp8))


@gluon.jit
def convert_tile(buffers: Buffers, step: gl.tensor, HALF: gl.constexpr, SIZES: gl.constexpr) -> None:
    """One half of its latent channels. The rotary ones go with the first."""
    stage = stage_of(buffers.tiles, step)
    wait_for(buffers.loaded, step)
    _convert(buffers.latents, stage * HALVES + HALF, SIZES)
    if HALF == 0:
        _convert(buffers.tiles.buffers, stage, SIZES)
    publish(buffers.tiles, step)
