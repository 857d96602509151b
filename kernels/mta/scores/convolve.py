"""Launching the convolution, forward and transposed."""

from torch import Tensor

from kcli.kernels.mta.scores.config import convolve_config
from kcli.kernels.mta.scores.convolve_kernel import convolve_kernel
from kcli.kernels.mta.scores.tiles import Strides, is_unaligned
from kcli.kernels.mta.scores.toeplitz import Gemm, count_row_blocks, gemm_problem
from kcli.kernels.runtime.compat import as_constants
from kcli.kernels.runtime.config import configured
from kcli.kernels.runtime.integers import ceil_div
from kcli.kernels.runtime.launch import Launch, compiler_options, pdl_options


def prepare_convolve(
    source: Tensor, scores: Tensor | None, gemm: Gemm, side: int, sparse: bool, mean_parts: int = 0
) -> tuple[Launch, tuple[int, ...]]:
    """The launch, and its target's shape. `scores` come backward, where the source is a gradient."""
    batch, _, source_length, _ = source.shape
    rows = cols = side
    if not gemm.TRANSPOSED:
        rows, cols = (side - 1) * gemm.ROW_STRIDE + 1, (side - 1) * gemm.COL_STRIDE + 1
    unaligned = is_unaligned(source_length, side) if gemm.TRANSPOSED else is_unaligned(source_length)
    itemsize = (source if scores is None else scores).itemsize
    out_length = source_length if gemm.TRANSPOSED else side
    problem = gemm_problem(gemm, out_length, itemsize) | {"unaligned": unaligned, "sparse": sparse}
    config = configured(
        convolve_config(gemm.BLOCK_M, gemm.TAPS, unaligned, itemsize), source.device, **problem
    )
    channels, block_cols = gemm.GROUPS * gemm.TARGETS, 64 * config.num_warps
    row_blocks, tiles = count_row_blocks(gemm, rows), ceil_div(cols, block_cols)
    launch = Launch(
        convolve_kernel,
        (batch * gemm.GROUPS * row_blocks * tiles * gemm.M_TILES,),
        source_strides=Strides(*source.stride()),
        scores_strides=None if scores is None else Strides(*scores.stride()),
        target_strides=Strides(channels * side * side, side * side, side, 1),
        source_length=source_length,
        target_length=side,
        row_blocks=row_blocks,
        tiles=tiles,
        GEMM=as_constants(gemm),
        SPARSE=sparse,
        UNALIGNED=unaligned,
        MEAN_PARTS=mean_parts,
        BLOCK_COLS=block_cols,
        **compiler_options(config),
        **pdl_options(source.device),
    )
    return launch, (batch, channels, side, side)
