"""MLA decoding on Hopper: one CTA an SM, whose warps form a pipeline. The grid is that of mla/kernel.py.

An accumulator of 64 rows by 512 channels fills the registers of two warpgroups, so those do only P·V. A third
computes the next tile's weights meanwhile, and TMA loads the tile after that. No registers are left for a
producer warp, so the loads are issued where a stage falls free.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from kcli.kernels.common.dependent_launch import pdl_launch_dependents, pdl_wait
from kcli.kernels.paged.mla.call import UNSPECIALISED, Call, Pointers, Strides
from kcli.kernels.paged.mla.hopper.accumulate import accumulate
from kcli.kernels.paged.mla.hopper.buffers import new_buffers
from kcli.kernels.paged.mla.hopper.load import Cache
from kcli.kernels.paged.mla.hopper.score import score_tiles
from kcli.kernels.paged.mla.spans import count_tiles, cursor_at, tile_range_of


@gluon.jit
def _run(call: Call, cache: Cache, SIZES: gl.constexpr, PDL: gl.constexpr, CONFIG: gl.constexpr) -> None:
    buffers = new_buffers(cache.latent.dtype, SIZES, CONFIG)
    fence_async_shared()
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    in_each_warp: gl.constexpr = gl.BlockedLayout([SIZES.block_batch // 32], [32], [4], [0])
    tile_counts = count_tiles(call, gl.arange(0, SIZES.block_batch, in_each_warp), SIZES)
    tile_range = tile_range_of(tile_counts)
    cursor = cursor_at(tile_range.begin, tile_counts)
    if tile_range.begin == tile_range.end:
        return
    # After the roles: the warps of each but the first, and their threads' registers. The first gets 184.
    gl.warp_specialize(
        [
            (score_tiles, (call, tile_range, cursor, buffers, SIZES, CONFIG)),
            (accumulate, (call, tile_range, cursor, buffers, cache, gl.constexpr(0), SIZES, CONFIG)),
            (accumulate, (call, tile_range, cursor, buffers, cache, gl.constexpr(1), SIZES, CONFIG)),
        ],
        [4, 4],
        [160, 160],
    )


@gluon.jit(do_not_specialize=UNSPECIALISED)
def hopper_mla_kernel(
    pointers: Pointers,
    latent: tma.tensor_descriptor,
    rotary: tma.tensor_descriptor,
    strides: Strides,
    scale: gl.tensor,
    kv_factor: gl.tensor,
    tokens: gl.tensor,
    batch: gl.tensor,
    pages: gl.tensor,
    capacity: gl.tensor,
    stride_table_batch: gl.tensor,
    SIZES: gl.constexpr,
    PDL: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    # Not through a variable: under Triton 3.6, strides of 1 would then be no constants to the other warps.
    _run(
        Call(pointers, strides, scale, kv_factor, tokens, batch, pages, capacity, stride_table_batch, None),
        Cache(latent, rotary),
        SIZES,
        PDL,
        CONFIG,
    )
