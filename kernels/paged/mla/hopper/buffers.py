"""What the warps share: a ring of three tiles, which fills the SM's shared memory."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kcli.kernels.common.hopper.layouts import BOX_COLUMNS, UNSWIZZLED, swizzled
from kcli.kernels.common.hopper.ring import Ring, new_barriers

SIDE = BOX_COLUMNS  # rows in a CTA, keys in a tile, and channels in a strip
HALVES = gl.constexpr(2)  # of the latent channels, each with a warpgroup of its own
STAGES = gl.constexpr(3)
TAIL = gl.constexpr(16)  # Q's last latent channels, for which no registers are left
IN_EACH_WARP = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


class Buffers(NamedTuple):
    tiles: Ring  # its buffers are the tiles' rotary strips, which their weights P later replace
    loaded: gl.shared_memory_descriptor  # TMA's barriers: the ring's own, unless a tile must be converted
    latents: gl.shared_memory_descriptor  # by stage and half
    valid_runs: gl.shared_memory_descriptor  # by stage: a bit for each run of keys on a page of the cache
    rescale: Ring  # of one stage, which is full once P is written too
    normaliser: gl.shared_memory_descriptor  # comes with a span's last `rescale`
    delays: gl.shared_memory_descriptor  # by stage: barriers for which a delayed P·V waits
    q_rotary: gl.shared_memory_descriptor
    q_tail: gl.shared_memory_descriptor


@gluon.jit
def new_buffers(DTYPE: gl.constexpr, SIZES: gl.constexpr, CONFIG: gl.constexpr) -> Buffers:
    rotary = gl.allocate_shared_memory(DTYPE, [STAGES, SIDE, SIDE], swizzled(SIDE))
    rescale = gl.allocate_shared_memory(gl.float32, [1, SIDE], UNSWIZZLED)
    loaded = new_barriers(STAGES, 1)
    return Buffers(
        Ring(rotary, loaded if SIZES.fp8 is None else new_barriers(STAGES, HALVES), new_barriers(STAGES, 1)),
        loaded,
        gl.allocate_shared_memory(DTYPE, [STAGES * HALVES, SIDE, SIZES.block_dv // HALVES], swizzled(SIDE)),
        gl.allocate_shared_memory(gl.int32, [STAGES, 1], UNSWIZZLED),
        Ring(rescale, new_barriers(1, 1), new_barriers(1, HALVES)),
        gl.allocate_shared_memory(gl.float32, [SIDE], UNSWIZZLED),
        new_barriers(STAGES, 1) if CONFIG.delays_values else loaded,
        gl.allocate_shared_memory(DTYPE, [SIDE, SIDE], swizzled(SIDE)),
        gl.allocate_shared_memory(DTYPE, [SIDE, TAIL], swizzled(TAIL)),
    )
