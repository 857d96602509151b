"""Each row's statistics, from which any kernel can recompute the probabilities. Those are never stored.

The max is not folded into an LSE or into the threshold, whose rounding error would grow with the scores.
"""

import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.dependent_launch import pdl_launch_dependents, pdl_wait
from kcli.kernels.common.softmax import finite_max, softmax_finish, softmax_step
from kcli.kernels.mta.scores.config import row_stats_config
from kcli.kernels.mta.scores.tiles import (
    Matrix,
    Rows,
    SoftmaxStats,
    SparsemaxStats,
    Strides,
    is_unaligned,
    load_causal,
    open_rows,
)
from kcli.kernels.runtime.config import configured
from kcli.kernels.runtime.integers import ceil_div, next_power_of_2
from kcli.kernels.runtime.launch import Launch, compiler_options, pdl_options


@triton.jit
def row_stats_kernel(
    scores_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    strides: Strides,
    length: tl.tensor,
    CHANNELS: tl.constexpr,
    SPARSE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row_tiles = tl.cdiv(length, BLOCK_ROWS)
    # In reverse: the last wave then has short rows, and leaves in L2 what the convolution reads first.
    cta = tl.num_programs(0) - 1 - tl.program_id(0)
    batch, channel = cta // CHANNELS // row_tiles, cta % CHANNELS
    first_row = cta // CHANNELS % row_tiles * BLOCK_ROWS
    scores = Matrix(scores_ptr, strides, length)
    rows = open_rows(scores, batch, channel, first_row + tl.arange(0, BLOCK_ROWS)[:, None])
    end = tl.minimum(first_row + BLOCK_ROWS, length)

    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    stats = _sparsemax_stats(rows, end, BLOCK_COLS) if SPARSE else _softmax_stats(rows, end, BLOCK_COLS)
    stats_ptr += ((batch * CHANNELS + channel).to(tl.int64) * length + rows.last) * len(stats)
    for index in tl.static_range(len(stats)):
        tl.store(stats_ptr + index, stats[index][:, None], mask=rows.last >= 0)


@triton.jit
def _softmax_stats(rows: Rows, end: tl.tensor, BLOCK_COLS: tl.constexpr) -> SoftmaxStats:
    row_max = tl.full([rows.last.shape[0]], float("-inf"), tl.float32)
    row_sum = tl.zeros_like(row_max)
    for first_col in range(0, end, BLOCK_COLS):
        scores = load_causal(rows, first_col + tl.arange(0, BLOCK_COLS)[None, :], float("-inf"))
        _, _, row_max, row_sum = softmax_step(scores, row_max, row_sum)
    normaliser, _ = softmax_finish(row_max, row_sum)
    return SoftmaxStats(finite_max(row_max), normaliser)


@triton.jit
def _sparsemax_stats(rows: Rows, end: tl.tensor, BLOCK_COLS: tl.constexpr) -> SparsemaxStats:
    """Newton's method on Σ max(s − τ, 0) = 1, from below (Michelot, 1986).

    The threshold only rises, so the support only shrinks. Once it stays the same, the threshold is exact.
    """
    row_max = tl.full([rows.last.shape[0]], float("-inf"), tl.float32)
    for first_col in range(0, end, BLOCK_COLS):
        scores = load_causal(rows, first_col + tl.arange(0, BLOCK_COLS)[None, :], float("-inf"))
        row_max = tl.maximum(row_max, tl.max(scores, axis=1))
    row_max = finite_max(row_max)

    threshold = tl.full([rows.last.shape[0]], -1.0, tl.float32)
    size = tl.zeros(threshold.shape, tl.int32)
    unsettled = tl.full([], 1, tl.int32)
    while unsettled > 0:
        previous_size, size, total = size, tl.zeros_like(size), tl.zeros_like(threshold)
        for first_col in range(0, end, BLOCK_COLS):
            scores = (
                load_causal(rows, first_col + tl.arange(0, BLOCK_COLS)[None, :], float("-inf"))
                - row_max[:, None]
            )
            outside = scores <= threshold[:, None]  # a NaN is inside, and so reaches the threshold
            size += tl.sum(tl.where(outside, 0, 1), axis=1)
            total += tl.sum(tl.where(outside, 0.0, scores), axis=1)
        size = tl.maximum(size, 1)
        threshold = tl.maximum(threshold, (total - 1) / size, propagate_nan=tl.PropagateNan.ALL)
        unsettled = tl.max(tl.abs(size - previous_size))
    return SparsemaxStats(row_max, 1.0 / size, threshold)


def is_sparse(stats: Tensor) -> bool:
    return stats.shape[3] == len(SparsemaxStats._fields)


def stats_shape(scores: Tensor, sparse: bool) -> tuple[int, ...]:
    return *scores.shape[:3], 2 + sparse


def prepare_row_stats(scores: Tensor, sparse: bool) -> Launch:
    (batch, channels, length, _), device = scores.shape, scores.device
    problem = {"length": next_power_of_2(length), "unaligned": is_unaligned(length), "sparse": sparse}
    config = configured(row_stats_config(length, sparse), device, **problem, dtype=scores.dtype)
    return Launch(
        row_stats_kernel,
        (batch * channels * ceil_div(length, config.block_rows),),
        strides=Strides(*scores.stride()),
        length=length,
        CHANNELS=channels,
        SPARSE=sparse,
        BLOCK_ROWS=config.block_rows,
        BLOCK_COLS=config.block_cols,
        **compiler_options(config),
        **pdl_options(device),
    )
