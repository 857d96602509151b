"""Convolve one causal matrix into another: the forward pass and, transposed, the probabilities' gradient.

A program owns a band of rows of one group's channels, over a tile of columns. It reads the source once, with
wide loads, applies the softmax on the way if asked, and multiplies by the banded matrix of band.py.
A tile above the diagonal reads nothing.
"""

import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.launch import COMPILER_OPTIONS, ceil_div
from kcli.kernels.common.numerics import dot
from kcli.kernels.mta.band import band_matrix, plan_band
from kcli.kernels.mta.tiles import RUN, STAGES, last_visible, load_shifted, load_stats, store_causal


@triton.jit(do_not_specialize=["top"])
def convolve_kernel(
    source_ptr: tl.tensor,
    stats_ptr: tl.tensor,  # with these, the source is the softmax of what is stored; or None
    matrix_ptr: tl.tensor,
    bias_ptr: tl.tensor,  # or None
    target_ptr: tl.tensor,  # contiguous
    source_length: tl.tensor,
    target_length: tl.tensor,
    top: tl.tensor,
    stride_batch: tl.tensor,
    stride_channel: tl.tensor,
    stride_row: tl.tensor,
    stride_col: tl.tensor,
    stride_bias: tl.tensor,
    LEFT: tl.constexpr,
    GROUPS: tl.constexpr,
    ZERO_ABOVE: tl.constexpr,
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
    col_tiles, bands = tl.cdiv(target_length, BLOCK_COLS), tl.cdiv(target_length, ROWS)
    first_col = tl.program_id(0) % col_tiles * BLOCK_COLS
    first_row = tl.program_id(0) // col_tiles % bands * ROWS
    batch_group = (tl.program_id(0) // col_tiles // bands).to(tl.int64)
    batch, group = batch_group // GROUPS, batch_group % GROUPS
    m_tile = tl.program_id(1)

    local_m, local_k = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_K)
    m = m_tile * BLOCK_M + local_m
    rows, channels = first_row + m // TARGETS, m % TARGETS
    cols = first_col + tl.arange(0, BLOCK_COLS)
    planes = batch_group * TARGETS + channels
    last_target = last_visible(rows, m < ROWS * TARGETS, target_length)
    if first_col >= first_row + ROWS:
        if ZERO_ABOVE:
            store_causal(target_ptr, planes, last_target, cols, target_length, 0.0)
        return

    MATRIX_TILE: tl.constexpr = BLOCK_M * BLOCK_K
    STEPS: tl.constexpr = K_TILES * PASSES
    matrix_ptr += (group * M_TILES + m_tile) * (STEPS * TAPS * MATRIX_TILE)
    matrix_ptr += local_m[:, None] * BLOCK_K + local_k[None, :]
    source_ptr += batch * stride_batch + group * SOURCES * stride_channel

    acc = tl.zeros([BLOCK_M, BLOCK_COLS], tl.float32)
    for step in range(STEPS):
        k = step // PASSES * BLOCK_K + local_k
        source_rows = first_row - top + k // SOURCES
        source_channels = (k % SOURCES).to(tl.int64)
        in_band = k < (ROWS + KERNEL_ROWS - 1) * SOURCES
        last = last_visible(source_rows, in_band, source_length)
        row_ptrs = source_ptr + source_channels * stride_channel + source_rows.to(tl.int64) * stride_row
        stats = load_stats(stats_ptr, batch_group * SOURCES + source_channels, last, source_length)
        shifted = load_shifted(
            row_ptrs, last, first_col + step % PASSES * RUN, source_length, stride_col, stats,
            LEFT, TAPS, BLOCK_COLS,
        )  # fmt: skip
        for tap in tl.static_range(TAPS):
            acc = dot(tl.load(matrix_ptr + (step * TAPS + tap) * MATRIX_TILE), shifted[tap], acc)

    if bias_ptr is not None:
        acc += tl.load(bias_ptr + (group * TARGETS + channels) * stride_bias).to(tl.float32)[:, None]
    store_causal(target_ptr, planes, last_target, cols, target_length, acc)


def _choose_tiles(itemsize: int, kernel_cols: int) -> tuple[int, int, int]:
    """BLOCK_M, BLOCK_K and BLOCK_COLS, as measured on an H100. Larger ones run out of registers."""
    if itemsize == 4:
        return 32, 32, 64
    return (32, 32, 128) if kernel_cols <= RUN.value else (64, 32, 64)


def convolve_probs(
    scores: Tensor, stats: Tensor, weight: Tensor, bias: Tensor | None, top: int, left: int, length: int
) -> Tensor:
    """[B, C_out, length, length]: the convolution of the scores' softmax, and zeros above the diagonal."""
    out = scores.new_empty((len(scores), len(weight), length, length))
    _launch(scores, stats, weight, bias, out, top, left, transposed=False)
    return out


def convolve_grad(grad_out: Tensor, scores: Tensor, weight: Tensor, top: int, left: int) -> Tensor:
    """The probabilities' gradient, in the scores' shape. Above the diagonal it is left unwritten."""
    grad = scores.new_empty(scores.shape)
    _, _, kernel_rows, kernel_cols = weight.shape
    _launch(
        grad_out, None, weight, None, grad, kernel_rows - 1 - top, kernel_cols - 1 - left, transposed=True
    )
    return grad


def _launch(
    source: Tensor,
    stats: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    top: int,
    left: int,
    *,
    transposed: bool,
) -> None:
    batch, source_channels, source_length, _ = source.shape
    _, target_channels, target_length, _ = target.shape
    groups = (target_channels if transposed else source_channels) // weight.shape[1]
    block_m, block_k, block_cols = _choose_tiles(source.element_size(), weight.shape[3])
    targets, sources = target_channels // groups, source_channels // groups
    band = plan_band(targets, sources, *weight.shape[2:], block_m, block_k)
    tiles = ceil_div(target_length, band.ROWS) * ceil_div(target_length, block_cols)
    convolve_kernel[batch * groups * tiles, band.M_TILES](
        source, stats, band_matrix(weight, groups, band, transposed=transposed), bias, target,
        source_length, target_length, top, *source.stride(), 0 if bias is None else bias.stride(0),
        LEFT=left, GROUPS=groups, ZERO_ABOVE=not transposed, **band._asdict(), BLOCK_COLS=block_cols,
        num_stages=STAGES, **COMPILER_OPTIONS,
    )  # fmt: skip
