"""The configs of the prefix launch and the suffix launch. The heuristics were measured on an H100."""

from typing import Annotated, NamedTuple

from kcli.kernels.runtime.config import (
    MIN_MMA_SIDE,
    MaxRegisters,
    MmaSide,
    Stages,
    Warps,
    mma_side,
)

# With these limits, one prefix CTA of 8 warps and two suffix CTAs of 4 fit an SM's 65,536 registers.
_PREFIX_REGISTERS, _SUFFIX_REGISTERS = 152, 104


class PrefixConfig(NamedTuple):
    block_m: MmaSide  # queries in a CTA
    block_n: MmaSide  # keys in a tile
    ctas_per_sm: Annotated[int, range(1, 9)]  # to aim for; it sets the number of splits
    num_warps: Warps
    num_stages: Stages
    maxnreg: MaxRegisters


class SuffixConfig(PrefixConfig):
    """The same fields, under a type that is overridden separately."""


def prefix_config(queries: int, block_d: int, itemsize: int) -> PrefixConfig:
    block_m, rows_in_16_kib = mma_side(queries), 16384 // (block_d * itemsize)
    if itemsize == 4:
        block_m, block_n, stages = min(block_m, rows_in_16_kib, 64), min(rows_in_16_kib, 32), 3
    else:
        block_m, block_n = min(block_m, 2 * rows_in_16_kib, 128), min(rows_in_16_kib, 64)
        stages = 5 if block_d <= 128 else 3  # within sm_86's 99 KB of shared memory
    return PrefixConfig(
        block_m=block_m,
        block_n=block_n,
        ctas_per_sm=1,
        num_warps=8 if block_m == 128 else 4,
        num_stages=stages,
        maxnreg=_PREFIX_REGISTERS if block_m == 128 else None,
    )


def suffix_config(queries: int, block_d: int, itemsize: int) -> SuffixConfig:
    rows_in_8_kib = max(MIN_MMA_SIDE, 8192 // (block_d * itemsize))
    block_m = min(mma_side(queries), rows_in_8_kib, 64)
    fits_limit = block_m == 16 and block_d in (64, 128) and itemsize == 2  # others would spill
    return SuffixConfig(
        block_m=block_m,
        block_n=min(rows_in_8_kib, 128),
        ctas_per_sm=2,
        num_warps=4,
        num_stages=5 if itemsize == 2 else 3,
        maxnreg=_SUFFIX_REGISTERS if fits_limit else None,
    )
