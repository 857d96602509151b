"""The configs of multi-token attention on scores. The heuristics were measured on an H100."""

from typing import Annotated, NamedTuple

from kcli.kernels.mta.scores.tiles import is_unaligned
from kcli.kernels.runtime.compat import INTERPRETING
from kcli.kernels.runtime.config import MaxRegisters, Stages, Warps, powers_of_2


class RowStatsConfig(NamedTuple):
    block_rows: Annotated[int, powers_of_2(1, 64)]
    block_cols: Annotated[int, powers_of_2(32, 1024)]
    num_warps: Warps


def row_stats_config(length: int, sparse: bool) -> RowStatsConfig:
    """A row stays within one warp, so that its reductions need no barrier."""
    if is_unaligned(length):  # Triton would spread a row over all warps
        return RowStatsConfig(block_rows=4, block_cols=128, num_warps=1)
    if length <= 512:
        return RowStatsConfig(block_rows=16, block_cols=128, num_warps=4)
    return RowStatsConfig(block_rows=4 if sparse else 8, block_cols=256, num_warps=4)


class GemmConfig(NamedTuple):
    """A tile of the Toeplitz matrix, for the convolutions and the weight's gradient alike."""

    block_m: Annotated[int, powers_of_2(16, 64)]
    block_k: Annotated[int, powers_of_2(16, 64)]


def gemm_config(targets: int, sources: int, kernel_rows: int, kernel_cols: int, itemsize: int) -> GemmConfig:
    """Registers bound it, since each tap holds a source tile."""
    if INTERPRETING:
        return GemmConfig(64, 64)  # its time follows the number of tiles, not their size
    halo = (kernel_rows - 1) * sources  # what a row block reads beyond its own rows
    if itemsize == 4 or kernel_cols > 3 or (halo <= 4 and targets <= 2):
        return GemmConfig(16, 16)
    fits_one_tile = targets <= 16 and 16 // targets * sources + halo <= 32
    return GemmConfig(16 if fits_one_tile else 32, 32)


class ConvolveConfig(NamedTuple):
    num_warps: Annotated[int, powers_of_2(1, 8)]  # each takes 64 columns
    num_stages: Stages
    maxnreg: MaxRegisters


def convolve_config(block_m: int, taps: int, unaligned: bool, itemsize: int) -> ConvolveConfig:
    # These tiles need a little over 128 registers. Capped there, an SM holds a fourth CTA.
    capped = block_m == 16 and taps <= (3 if unaligned else 5) and itemsize == 2
    # One stage: pipelining would fetch each of the overlapping source tiles in full.
    return ConvolveConfig(num_warps=2 if unaligned else 4, num_stages=1, maxnreg=128 if capped else None)


class WeightGradConfig(NamedTuple):
    """A CTA is always one warp."""

    block_cols: Annotated[int, powers_of_2(32, 128)]
    splits: Annotated[int, range(1, 9)]  # CTAs that share a row block's columns
    ctas_per_sm: Annotated[int, range(1, 33)]  # as many as fit: more would run in a second wave
    num_stages: Stages


def weight_grad_config(
    tile: GemmConfig, taps: int, steps: int, length: int, itemsize: int
) -> WeightGradConfig:
    """`block_cols` and `splits` affect the rounding of the scores' gradient, so they ignore the batch."""
    if itemsize == 4 or length <= 128 or tile.block_m > 16 or taps > (3 if is_unaligned(length) else 5):
        block_cols = 32
    else:
        block_cols = max(32, 2048 // tile.block_k // (2 if taps > 3 else 1))
    splits = 1 if length <= 512 else max(1, 4 // steps)
    return WeightGradConfig(block_cols, splits, ctas_per_sm=8, num_stages=1)
