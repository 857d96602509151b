"""The configs of reblocking. The heuristics were measured on an H100."""

from typing import Annotated, NamedTuple

import torch

from kcli.kernels.runtime.config import MmaSide, Stages, Warps, configured, powers_of_2
from kcli.kernels.runtime.integers import next_power_of_2

_Tile = Annotated[int, powers_of_2(32, 8192)]


class MomentConfig(NamedTuple):
    tile: MmaSide  # sampled rows
    num_warps: Warps
    num_stages: Stages


def moment_config(on_tensor_cores: bool) -> MomentConfig:
    return MomentConfig(tile=128 if on_tensor_cores else 16, num_warps=8, num_stages=1)


class NormsConfig(NamedTuple):
    tile: MmaSide  # tokens
    num_warps: Warps
    num_stages: Stages
    chunk: _Tile = 2048  # tokens in a CTA, which loads M once for them all


def norms_config(itemsize: int) -> NormsConfig:
    if itemsize == 4:
        return NormsConfig(tile=16, num_warps=8, num_stages=1)
    return NormsConfig(tile=64, num_warps=4, num_stages=3)


class DirectionsConfig(NamedTuple):
    block_dim: Annotated[int, powers_of_2(16, 64)] = 32  # rows of M at a time; few, for occupancy
    num_warps: Warps = 2
    num_stages: Stages = 2


class ScoreConfig(NamedTuple):
    num_warps: Warps = 4


class CutConfig(NamedTuple):
    tile: _Tile
    num_warps: Warps


def cut_config(tokens: int, device: torch.device) -> CutConfig:
    return configured(_cut_tile(tokens), device, tokens=next_power_of_2(tokens))


def _cut_tile(tokens: int) -> CutConfig:
    """Long cuts are few, so each gets a whole SM. A short one gets one warp, which needs no barriers."""
    if tokens > 10240:
        return CutConfig(tile=4096, num_warps=16)
    return CutConfig(tile=1024, num_warps=4) if tokens > 1280 else CutConfig(tile=128, num_warps=1)


class PermuteConfig(NamedTuple):
    """For moving ids, and for inverting the order."""

    tile: _Tile = 1024
    num_warps: Warps = 4
