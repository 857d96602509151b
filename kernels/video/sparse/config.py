"""The configs of routing and sparse attention. They were measured on an H100."""

from typing import Annotated, NamedTuple

from kcli.kernels.runtime.config import MaxRegisters, MmaSide, Stages, Warps, powers_of_2
from kcli.kernels.video.layout import BLOCK_TOKENS

_Tile = Annotated[int, powers_of_2(32, 1024)]


class MeansConfig(NamedTuple):
    num_warps: Warps = 2


class AffinityConfig(NamedTuple):
    tile: MmaSide = 64  # blocks on each side
    num_warps: Warps = 4
    num_stages: Stages = 3


class RouteConfig(NamedTuple):
    tile: _Tile = 128
    num_warps: Warps = 1


class PackConfig(NamedTuple):
    maxnreg: MaxRegisters
    num_warps: Warps = 4


def pack_config(itemsize: int) -> PackConfig:
    return PackConfig(maxnreg=None if itemsize == 4 else 128)  # four CTAs an SM


class BlockMaskConfig(NamedTuple):
    tile: _Tile = 256
    num_warps: Warps = 1


class SparseConfig(NamedTuple):
    block_n: Annotated[int, powers_of_2(16, BLOCK_TOKENS)]  # keys in a TMA load
    num_warps: Warps
    num_stages: Stages
    gluon: Annotated[int, (0, 1)] = 1  # whether Hopper takes its own kernel, which has only the next field
    k_stages: Annotated[int, (2, 3)] = 2


def sparse_config(itemsize: int) -> SparseConfig:
    if itemsize == 4:  # a whole block of keys, in two TF32 parts, would not fit every GPU's shared memory
        return SparseConfig(block_n=16, num_warps=4, num_stages=1)
    return SparseConfig(block_n=BLOCK_TOKENS, num_warps=4, num_stages=3)
