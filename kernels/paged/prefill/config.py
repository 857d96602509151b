"""The two prefill kernels' configs, from shapes alone. The heuristics were measured on an H100."""

from typing import Annotated, NamedTuple

from kcli.kernels.runtime.config import MmaSide, Stages, Warps, powers_of_2


class PrefillConfig(NamedTuple):
    gluon: Annotated[int, (0, 1)]  # whether to run the Hopper kernel where it can; the rest is for the other
    block_m: MmaSide  # rows in a work item
    block_n: MmaSide  # keys in a tile
    ctas_per_sm: Annotated[int, range(1, 5)]  # no more than fit at once, or some start their long items last
    segment_keys: Annotated[int, powers_of_2(256, 16384)]  # for both kernels; see segments.py
    num_warps: Warps
    num_stages: Stages


class HopperPrefillConfig(NamedTuple):
    block_n: Annotated[int, powers_of_2(64, 128)]
    q_stages: Annotated[int, (1, 2)]
    k_stages: Annotated[int, range(2, 9)]
    v_stages: Annotated[int, range(2, 9)]
    fp8_stages: Stages  # of K and of V, before their conversion


def prefill_config(block_d: int, itemsize: int, is_hopper: bool) -> PrefillConfig:
    """`block_d` is the larger of the two head sizes, padded."""
    rows_in_16_kib = 16384 // (block_d * itemsize)
    if block_d > 256:
        block_m, block_n, stages = (16, 16, 1) if itemsize == 4 else (64, 32, 2) if is_hopper else (32, 16, 2)
    elif itemsize == 4:
        block_m, block_n, stages = min(rows_in_16_kib, 64), min(rows_in_16_kib, 32), 2
    else:
        block_m, block_n = min(2 * rows_in_16_kib, 128), min(rows_in_16_kib, 64)
        stages = 3 if block_d <= 128 else 2  # within sm_86's 99 KB of shared memory
        if is_hopper:
            stages = 5
    return PrefillConfig(
        gluon=1,
        block_m=block_m,
        block_n=block_n,
        ctas_per_sm=1,
        segment_keys=4096,
        num_warps=8 if block_m == 128 or block_m * block_d > 16384 else 4,
        num_stages=stages,
    )


def hopper_prefill_config(columns: int, is_fp8: bool) -> HopperPrefillConfig:
    """Each fits an SM's 227 KB of shared memory. More stages that would also fit are no faster."""
    block_n = 64 if columns == 256 else 128
    if is_fp8:
        stages = {64: (2, 3, 3, 5), 128: (1, 2, 2, 2), 256: (1, 2, 2, 1)}[columns]
    else:
        stages = {64: (2, 4, 4, 1), 128: (2, 2, 2, 1), 192: (1, 2, 2, 1), 256: (1, 3, 2, 1)}[columns]
    return HopperPrefillConfig(block_n, *stages)
