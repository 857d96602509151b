"""The two prefill kernels' configs, from shapes alone. The heuristics were measured on an H100."""

from typing import Annotated, NamedTuple

from kcli.kernels.runtime.config import MIN_MMA_SIDE, MmaSide, Stages, Warps, heuristic, powers_of_2


class PrefillConfig(NamedTuple):
    gluon: Annotated[int, (0, 1)]  # whether to run the Hopper kernel where it can; the rest is for the other
    block_m: MmaSide  # rows in a work item
    block_n: MmaSide  # keys in a tile
    ctas_per_sm: Annotated[int, range(1, 5)]
    num_warps: Warps
    num_stages: Stages


class HopperConfig(NamedTuple):
    block_n: Annotated[int, powers_of_2(64, 128)]
    q_stages: Annotated[int, (1, 2)]
    k_stages: Annotated[int, range(2, 9)]
    v_stages: Annotated[int, range(2, 9)]
    fp8_stages: Stages  # of K and of V, before their conversion
    regs: Annotated[int, range(256)] = 232
    look: Annotated[int, range(99)] = 2
    share: Annotated[int, range(99)] = 45
    krel: Annotated[int, (0, 1)] = 0
    pin: Annotated[int, (0, 1)] = 1
    dyn: Annotated[int, (0, 1)] = 0
    max_run: Annotated[int, range(999)] = 128


@heuristic
def prefill_config(block_d: int, itemsize: int, is_hopper: bool) -> PrefillConfig:
    rows_in_16_kib = 16384 // (block_d * itemsize)
    block_m = min(2 * rows_in_16_kib, 128 if itemsize == 2 else 64)
    block_n = max(MIN_MMA_SIDE, min(rows_in_16_kib, 64 if itemsize == 2 else 32))
    stages = 2 if itemsize == 4 else 5 if is_hopper else 3
    return PrefillConfig(1, block_m, block_n, 1, 8 if block_m == 128 else 4, stages)


@heuristic
def hopper_config(block_d: int, is_fp8: bool) -> HopperConfig:
    """Each fills an SM's 227 KB of shared memory."""
    block_n = 64 if block_d == 256 else 128
    if is_fp8:
        stages = {64: (2, 3, 3, 5), 128: (1, 2, 2, 2), 256: (1, 2, 2, 1)}[block_d]
    else:
        stages = {64: (2, 6, 6, 1), 128: (2, 2, 3, 1), 256: (1, 3, 2, 1)}[block_d]
    return HopperConfig(block_n, *stages)
