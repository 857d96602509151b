"""The causal softmax's passes over whole rows: its statistics, and its backward.

A program owns a few rows of one channel and reads them up to the diagonal. The probabilities are never
stored: two numbers a row let any kernel recompute them from the scores. They are the maximum and the
normaliser, not the log-sum-exp, whose rounding would grow with the scores' size.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.launch import COMPILER_OPTIONS, ceil_div
from kcli.kernels.common.numerics import finite_max, softmax_finish, softmax_step
from kcli.kernels.mta.tiles import last_visible, load_causal, load_probs, load_stats, store_causal


@triton.jit
def _own_rows(length: tl.tensor, BLOCK_ROWS: tl.constexpr) -> tl.tuple:
    """This program's plane (batch · C + channel), its rows, and the end of their visible columns."""
    row_tiles = tl.cdiv(length, BLOCK_ROWS)
    # Backwards, so that the launch ends on short rows.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    first_row = program % row_tiles * BLOCK_ROWS
    plane = (program // row_tiles).to(tl.int64)
    return plane, first_row + tl.arange(0, BLOCK_ROWS), tl.minimum(first_row + BLOCK_ROWS, length)


@triton.jit
def row_stats_kernel(
    scores_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    length: tl.tensor,
    stride_batch: tl.tensor,
    stride_channel: tl.tensor,
    stride_row: tl.tensor,
    stride_col: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    plane, rows, end = _own_rows(length, BLOCK_ROWS)
    last = last_visible(rows, True, length)
    scores_ptr += plane // CHANNELS * stride_batch + plane % CHANNELS * stride_channel
    row_ptrs = scores_ptr + rows.to(tl.int64) * stride_row

    row_max = tl.full([BLOCK_ROWS], float("-inf"), tl.float32)
    row_sum = tl.zeros([BLOCK_ROWS], tl.float32)
    for first_col in range(0, end, BLOCK_COLS):
        cols = first_col + tl.arange(0, BLOCK_COLS)
        scores = load_causal(row_ptrs, last, cols, length, stride_col, float("-inf"))
        _, _, row_max, row_sum = softmax_step(scores.to(tl.float32), row_max, row_sum)

    normaliser, _ = softmax_finish(row_max, row_sum)
    stats_ptr += (plane * length + rows) * 2
    tl.store(stats_ptr, finite_max(row_max), mask=rows < length)
    tl.store(stats_ptr + 1, normaliser, mask=rows < length)


@triton.jit
def softmax_backward_kernel(
    scores_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    grad_ptr: tl.tensor,  # contiguous; comes as the probabilities' gradient and leaves as the scores'
    length: tl.tensor,
    stride_batch: tl.tensor,
    stride_channel: tl.tensor,
    stride_row: tl.tensor,
    stride_col: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    plane, rows, end = _own_rows(length, BLOCK_ROWS)
    last = last_visible(rows, True, length)
    stats = load_stats(stats_ptr, plane, last, length)
    scores_ptr += plane // CHANNELS * stride_batch + plane % CHANNELS * stride_channel
    row_ptrs = scores_ptr + rows.to(tl.int64) * stride_row
    grad_row_ptrs = grad_ptr + (plane * length + rows) * length

    products = tl.zeros([BLOCK_ROWS, BLOCK_COLS], tl.float32)
    for first_col in range(0, end, BLOCK_COLS):
        cols = first_col + tl.arange(0, BLOCK_COLS)
        probs = load_probs(row_ptrs, last, cols, length, stride_col, stats)
        products += probs * load_causal(grad_row_ptrs, last, cols, length, 1, 0.0)
    mean_grad = tl.sum(products, axis=1)

    # The second read comes from cache. Beyond the diagonal nothing is read, and zeros are written.
    for first_col in range(0, length, BLOCK_COLS):
        cols = first_col + tl.arange(0, BLOCK_COLS)
        probs = load_probs(row_ptrs, last, cols, length, stride_col, stats)
        grad = probs * (load_causal(grad_row_ptrs, last, cols, length, 1, 0.0) - mean_grad[:, None])
        store_causal(grad_ptr, plane + tl.zeros_like(rows), last, cols, length, grad)


def row_stats(scores: Tensor) -> Tensor:
    """fp32 [B, C, L, 2]: each row's maximum, and the reciprocal of its sum of exponentials."""
    stats = scores.new_empty((*scores.shape[:3], 2), dtype=torch.float32)
    # A warp to a row, so that reductions need no barrier.
    _launch_on_rows(row_stats_kernel, (4, 256), scores, stats)
    return stats


def softmax_backward_(grad: Tensor, scores: Tensor, stats: Tensor) -> None:
    """Turn the probabilities' gradient, given up to the diagonal, into the scores', in place."""
    _launch_on_rows(softmax_backward_kernel, (1, 1024), scores, stats, grad)  # one row stays in cache


def _launch_on_rows(
    kernel: triton.JITFunction, long_tile: tuple[int, int], scores: Tensor, *others: Tensor
) -> None:
    batch, channels, length, _ = scores.shape
    rows, cols = (16, 128) if length <= 512 else long_tile
    kernel[(batch * channels * ceil_div(length, rows),)](
        scores, *others, length, *scores.stride(),
        CHANNELS=channels, BLOCK_ROWS=rows, BLOCK_COLS=cols, **COMPILER_OPTIONS,
    )  # fmt: skip
