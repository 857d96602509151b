"""The configs of the search for a density. They were measured on an H100."""

from typing import Annotated, NamedTuple

from kcli.kernels.runtime.config import MaxRegisters, Stages, Warps, powers_of_2


class PriorityConfig(NamedTuple):
    tile: Annotated[int, powers_of_2(16, 128)] = 64  # key blocks in a step
    num_warps: Warps = 4
    num_stages: Stages = 3


class ProbeConfig(NamedTuple):
    num_stages: Stages
    maxnreg: MaxRegisters
    num_warps: Warps = 4
    ctas_per_sm: Annotated[int, range(1, 33)] = 9  # decides into how many splits the keys go


def probe_config(itemsize: int) -> ProbeConfig:
    return ProbeConfig(1, maxnreg=None) if itemsize == 4 else ProbeConfig(3, maxnreg=168)  # three CTAs an SM


class ProbeSummariesConfig(NamedTuple):
    num_warps: Warps = 4
    num_stages: Stages = 2


class ErrorsConfig(NamedTuple):
    num_warps: Warps = 8
