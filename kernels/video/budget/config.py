"""The configs of the search for a density. They were measured on an H100."""

from typing import Annotated, NamedTuple

from kcli.kernels.runtime.config import Stages, Warps, powers_of_2


class PriorityConfig(NamedTuple):
    tile: Annotated[int, powers_of_2(16, 64)] = 32  # key blocks in a step
    num_warps: Warps = 4
    num_stages: Stages = 2


class ProbeConfig(NamedTuple):
    num_stages: Stages
    num_warps: Warps = 4
    ctas_per_sm: Annotated[int, range(1, 33)] = 8  # decides into how many splits the keys go


def probe_config(itemsize: int) -> ProbeConfig:
    return ProbeConfig(num_stages=1 if itemsize == 4 else 3)


class ErrorsConfig(NamedTuple):
    num_warps: Warps = 4
    num_stages: Stages = 2
