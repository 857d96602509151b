"""Gradients of the weight and the bias.

The gradient of band.py's matrix is grad_out[m, col] · probs[k, col + tap − left]ᵀ, a product over columns.
A program owns one tile of it and adds up several bands, each as far as the diagonal. It stores the entries
that hold a weight, and a sum over programs and rows ends the job: without atomics, reruns give equal bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.launch import COMPILER_OPTIONS, ceil_div, processor_count
from kcli.kernels.common.numerics import dot
from kcli.kernels.mta.band import plan_band
from kcli.kernels.mta.tiles import RUN, STAGES, last_visible, load_causal, load_shifted, load_stats


@triton.jit(do_not_specialize=["batches", "top"])
def weight_grad_kernel(
    scores_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    partial_ptr: tl.tensor,  # [shares, band rows, C_out, a filter's weights and then its bias], contiguous
    batches: tl.tensor,
    length: tl.tensor,
    out_length: tl.tensor,
    top: tl.tensor,
    stride_scores_batch: tl.tensor,
    stride_scores_channel: tl.tensor,
    stride_scores_row: tl.tensor,
    stride_scores_col: tl.tensor,
    stride_grad_batch: tl.tensor,
    stride_grad_channel: tl.tensor,
    stride_grad_row: tl.tensor,
    stride_grad_col: tl.tensor,
    LEFT: tl.constexpr,
    GROUPS: tl.constexpr,
    TARGETS: tl.constexpr,
    SOURCES: tl.constexpr,
    KERNEL_ROWS: tl.constexpr,
    KERNEL_COLS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    M_TILES: tl.constexpr,
    K_TILES: tl.constexpr,
    TAPS: tl.constexpr,
    PASSES: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    tap_pass = tl.program_id(0) % PASSES
    k_tile = tl.program_id(0) // PASSES % K_TILES
    m_tile = tl.program_id(0) // (PASSES * K_TILES) % M_TILES
    group = (tl.program_id(0) // (PASSES * K_TILES * M_TILES)).to(tl.int64)
    share, shares = tl.program_id(1), tl.num_programs(1)

    m = m_tile * BLOCK_M + tl.arange(0, BLOCK_M)
    k = k_tile * BLOCK_K + tl.arange(0, BLOCK_K)
    m_rows, out_channels = m // TARGETS, group * TARGETS + m % TARGETS
    k_rows, in_channels = k // SOURCES, group * SOURCES + k % SOURCES

    sums: tl.tuple = ()
    for _ in tl.static_range(TAPS):
        sums = sums + (tl.zeros([BLOCK_M, BLOCK_K], tl.float32),)
    # A product with ones adds up the columns without passing values between threads.
    ones = tl.full([BLOCK_COLS, 16], 1.0, grad_ptr.dtype.element_ty)
    bias_sums = tl.zeros([BLOCK_M, 16], tl.float32)

    bands = tl.cdiv(out_length, ROWS)
    for item in range(share, bands * batches, shares):
        batch = tl.cast(item % batches, tl.int64)
        first_row = (bands - 1 - item // batches) * ROWS  # the longest first
        grad_rows, rows = first_row + m_rows, first_row - top + k_rows
        grad_last = last_visible(grad_rows, m_rows < ROWS, out_length)
        last = last_visible(rows, k_rows < ROWS + KERNEL_ROWS - 1, length)
        grad_ptrs = grad_ptr + batch * stride_grad_batch + out_channels * stride_grad_channel
        grad_ptrs += grad_rows.to(tl.int64) * stride_grad_row
        row_ptrs = scores_ptr + batch * stride_scores_batch + in_channels * stride_scores_channel
        row_ptrs += rows.to(tl.int64) * stride_scores_row
        stats = load_stats(stats_ptr, batch * GROUPS * SOURCES + in_channels, last, length)

        for first_col in range(0, tl.minimum(first_row + ROWS, out_length), BLOCK_COLS):
            cols = first_col + tl.arange(0, BLOCK_COLS)
            grad = load_causal(grad_ptrs, grad_last, cols, out_length, stride_grad_col, 0.0)
            shifted = load_shifted(
                row_ptrs, last, first_col + tap_pass * RUN, length, stride_scores_col, stats,
                LEFT, TAPS, BLOCK_COLS,
            )  # fmt: skip
            updated: tl.tuple = ()
            for tap in tl.static_range(TAPS):
                updated = updated + (dot(grad, tl.trans(shifted[tap]), sums[tap]),)
            sums = updated
            bias_sums = dot(grad, ones, bias_sums)

    FILTER: tl.constexpr = SOURCES * KERNEL_ROWS * KERNEL_COLS
    filter_ptrs = partial_ptr + ((share * ROWS + m_rows) * GROUPS * TARGETS + out_channels) * (FILTER + 1)
    kernel_row = k_rows[None, :] - m_rows[:, None]
    holds_weight = (m_rows < ROWS)[:, None] & (kernel_row >= 0) & (kernel_row < KERNEL_ROWS)
    offsets = ((k % SOURCES)[None, :] * KERNEL_ROWS + kernel_row) * KERNEL_COLS
    for tap in tl.static_range(TAPS):
        kernel_col = tap_pass * TAPS + tap
        if kernel_col < KERNEL_COLS:
            tl.store(filter_ptrs[:, None] + offsets + kernel_col, sums[tap], mask=holds_weight)
    if k_tile == 0 and tap_pass == 0:
        tl.store(filter_ptrs + FILTER, tl.sum(bias_sums, axis=1) / 16, mask=m_rows < ROWS)


def weight_and_bias_grads(
    grad_out: Tensor, scores: Tensor, stats: Tensor, weight: Tensor, top: int, left: int
) -> tuple[Tensor, Tensor]:
    batch, in_channels, length, _ = scores.shape
    _, out_channels, out_length, _ = grad_out.shape
    groups = in_channels // weight.shape[1]
    block_m, block_k, block_cols = (32, 32, 32) if scores.dtype == torch.float32 else (64, 32, 64)
    band = plan_band(out_channels // groups, *weight.shape[1:], block_m, block_k)
    tiles = groups * band.M_TILES * band.K_TILES * band.PASSES
    # Enough programs to even out the bands' lengths, and few enough to keep the partial sums small.
    shares = min(
        batch * ceil_div(out_length, band.ROWS), ceil_div(16 * processor_count(scores.device), tiles)
    )
    filter_size = weight.numel() // out_channels
    partial = scores.new_empty((shares * band.ROWS, out_channels, filter_size + 1), dtype=torch.float32)
    weight_grad_kernel[tiles, shares](
        scores, stats, grad_out, partial, batch, length, out_length, top,
        *scores.stride(), *grad_out.stride(),
        LEFT=left, GROUPS=groups, **band._asdict(), BLOCK_COLS=block_cols,
        num_stages=STAGES, **COMPILER_OPTIONS,
    )  # fmt: skip
    total = partial.sum(0)
    return total[:, :-1].reshape(weight.shape).to(weight.dtype), total[:, -1].to(weight.dtype)
