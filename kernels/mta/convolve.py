"""Convolve one causal matrix into another: the output and, with the band transposed, the scores' gradient.

A program owns a band of rows of one group's channels, and walks along a stretch of its columns. It reads the
source with wide loads and multiplies by the banded matrix of band.py. Forward, the source becomes probabilities
on its way in. Backward, the product is the probabilities' gradient, and becomes the scores' on its way out.
Beyond the diagonal nothing is read.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.launch import ceil_div, processor_count
from kcli.kernels.common.numerics import dot
from kcli.kernels.common.overlap import early_launch, let_next_start, wait_for_previous
from kcli.kernels.common.prepared import Launch, remember
from kcli.kernels.mta.band import (
    Band,
    band_matrix,
    band_rows,
    count_bands,
    load_matrices,
    plan_band,
    sources_of,
    targets_of,
)
from kcli.kernels.mta.options import Convolution
from kcli.kernels.mta.tiles import RUN, STAGES, load_probs, load_shifted, load_stats, open_rows, store_causal


@triton.jit(do_not_specialize=["bands", "stretches", "stretch_tiles"])
def convolve_kernel(
    source_ptr: tl.tensor,
    target_ptr: tl.tensor,
    matrix_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    bias_ptr: tl.tensor,  # forward; or None
    scores_ptr: tl.tensor,  # backward
    means_ptr: tl.tensor,  # backward: [B, C_in, L, MEAN_PARTS], from weight_grad.py
    source_strides: tl.tuple,
    target_strides: tl.tuple,
    scores_strides: tl.tuple,
    source_length: tl.tensor,
    target_length: tl.tensor,
    bands: tl.tensor,
    stretches: tl.tensor,
    stretch_tiles: tl.tensor,
    BAND: tl.constexpr,
    SPARSE: tl.constexpr,
    MEAN_PARTS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    stretch, m_tile = tl.program_id(0) % stretches, tl.program_id(1)
    first_row, last_row = band_rows(tl.program_id(0) // stretches % bands, BAND)
    batch_group = tl.program_id(0) // stretches // bands
    batch, group = batch_group // BAND.GROUPS, batch_group % BAND.GROUPS

    ROW_SPACING: tl.constexpr = 1 if BAND.TRANSPOSED else BAND.ROW_STRIDE
    COL_SPACING: tl.constexpr = 1 if BAND.TRANSPOSED else BAND.COL_STRIDE
    channels, rows = targets_of(m_tile * BAND.BLOCK_M + tl.arange(0, BAND.BLOCK_M), group, first_row, BAND)
    target = open_rows(target_ptr, target_strides, target_length, batch, channels, rows, ROW_SPACING)
    first_tile = stretch * stretch_tiles
    end_tile = tl.minimum(
        first_tile + stretch_tiles, (target_length - 1) * COL_SPACING // BAND.BLOCK_COLS + 1
    )
    visible_tiles = tl.minimum(last_row // ROW_SPACING * COL_SPACING // BAND.BLOCK_COLS + 1, end_tile)

    wait_for_previous(EARLY)
    let_next_start(EARLY)
    if first_tile < visible_tiles:
        start = tl.zeros([BAND.BLOCK_M], tl.float32)
        if BAND.TRANSPOSED:
            planes = batch * (BAND.GROUPS * BAND.TARGETS) + channels
            scores = open_rows(scores_ptr, scores_strides, target_length, batch, channels, rows)
            target_stats = load_stats(stats_ptr, planes, scores, SPARSE)
            mean_ptrs = means_ptr + (planes.to(tl.int64) * target_length + rows) * MEAN_PARTS
            for part in range(MEAN_PARTS):
                start -= tl.load(mean_ptrs + part, mask=target.last >= 0, other=0.0)
        elif bias_ptr is not None:
            start += tl.load(bias_ptr + channels).to(tl.float32)

        STEPS: tl.constexpr = BAND.K_TILES * BAND.PASSES
        place = (
            source_ptr,
            source_strides,
            source_length,
            stats_ptr,
            matrix_ptr,
            batch,
            group,
            m_tile,
            first_row,
        )
        if STEPS == 1:
            only_step = _open_step(0, *place, BAND, SPARSE)
        for tile in range(first_tile, visible_tiles):
            acc = tl.broadcast_to(start[:, None], [BAND.BLOCK_M, BAND.BLOCK_COLS])
            for step in range(STEPS):
                source, stats, matrices = only_step if STEPS == 1 else _open_step(step, *place, BAND, SPARSE)
                first_col = tile * BAND.BLOCK_COLS + step % BAND.PASSES * (RUN * BAND.COL_DILATION)
                shifted = load_shifted(source, first_col, stats, BAND, matrix_ptr.dtype.element_ty)
                for tap in tl.static_range(BAND.TAPS):
                    acc = dot(matrices[tap], shifted[tap], acc)
            cols = tile * BAND.BLOCK_COLS + tl.arange(0, BAND.BLOCK_COLS)
            if BAND.TRANSPOSED:
                acc = _to_scores_grad(acc, load_probs(scores, cols, target_stats), SPARSE)
            store_causal(target, cols, acc, COL_SPACING)

    for tile in range(tl.maximum(first_tile, visible_tiles), end_tile):
        store_causal(target, tile * BAND.BLOCK_COLS + tl.arange(0, BAND.BLOCK_COLS), 0.0, COL_SPACING)


@triton.jit
def _open_step(
    step: tl.tensor,
    source_ptr: tl.tensor,
    strides: tl.tuple,
    length: tl.tensor,
    stats_ptr: tl.tensor,
    matrix_ptr: tl.tensor,
    batch: tl.tensor,
    group: tl.tensor,
    m_tile: tl.tensor,
    first_row: tl.tensor,
    BAND: tl.constexpr,
    SPARSE: tl.constexpr,
) -> tl.tuple:
    """What a step needs at any column: its source rows, their statistics and its matrices."""
    k = step // BAND.PASSES * BAND.BLOCK_K + tl.arange(0, BAND.BLOCK_K)
    channels, rows = sources_of(k, group, first_row, BAND)
    source = open_rows(
        source_ptr, strides, length, batch, channels, rows, BAND.ROW_STRIDE if BAND.TRANSPOSED else 1
    )
    stats: tl.tuple = ()
    if not BAND.TRANSPOSED:
        stats = load_stats(stats_ptr, batch * (BAND.GROUPS * BAND.SOURCES) + channels, source, SPARSE)
    return source, stats, load_matrices(matrix_ptr, group, m_tile, step, BAND)


@triton.jit
def _to_scores_grad(centred: tl.tensor, probs: tl.tensor, SPARSE: tl.constexpr) -> tl.tensor:
    """From the probabilities' gradient less its row's mean."""
    slope = (probs > 0).to(tl.float32) if SPARSE else probs
    # A key that holds its whole row is the mean. The two were rounded differently, and would not cancel.
    return centred * tl.where(probs == 1, 0.0, slope)


def convolve_probs(
    scores: Tensor, stats: Tensor, weight: Tensor, bias: Tensor | None, conv: Convolution
) -> Tensor:
    """The convolution of the probabilities, in the weight's dtype, with zeros above the diagonal."""
    band, launch, shape = _prepare(
        scores.shape, scores.stride(), None, weight.shape, conv, stats.shape[3] == 3, 0,
        max(scores.itemsize, weight.itemsize), scores.device,
    )  # fmt: skip
    out = weight.new_empty(shape)
    launch(scores, out, band_matrix(weight, band), stats, bias, None, None)
    return out


def scores_grad(
    grad_out: Tensor, scores: Tensor, stats: Tensor, means: Tensor, weight: Tensor, conv: Convolution
) -> Tensor:
    band, launch, shape = _prepare(
        scores.shape, scores.stride(), grad_out.stride(), weight.shape, conv, stats.shape[3] == 3,
        means.shape[3], max(scores.itemsize, weight.itemsize), scores.device,
    )  # fmt: skip
    grad = scores.new_empty(shape)
    launch(grad_out, grad, band_matrix(weight, band), stats, None, scores, means)
    return grad


def _choose_tile(itemsize: int, weight_shape: torch.Size, transposed: bool) -> tuple[int, int, int, int, int]:
    """BLOCK_M, BLOCK_K, BLOCK_COLS, warps and the most tiles a program, as measured on an H100."""
    if itemsize == 4:
        return 32, 32, 64, 4, 8
    return (32, 32, 128, 4, 8) if weight_shape[3] <= RUN.value else (64, 32, 64, 4, 8)


@remember
def _prepare(
    shape: torch.Size,
    scores_strides: tuple[int, ...],
    grad_strides: tuple[int, ...] | None,
    weight_shape: torch.Size,
    conv: Convolution,
    sparse: bool,
    mean_parts: int,
    itemsize: int,
    device: torch.device,
) -> tuple[Band, Launch, tuple[int, ...]]:
    batch, _, length, _ = shape
    transposed = grad_strides is not None
    *tile, warps, most_tiles = _choose_tile(itemsize, weight_shape, transposed)
    band = plan_band(weight_shape, conv, tile, transposed=transposed)
    if transposed:
        source_length, side, rows, cols = conv.out_length, length, length, length
    else:
        source_length, side = length, conv.out_length
        rows, cols = (side - 1) * conv.row_stride + 1, (side - 1) * conv.col_stride + 1
    channels, bands, tiles = (
        band.GROUPS * band.TARGETS,
        count_bands(band, rows),
        ceil_div(cols, band.BLOCK_COLS),
    )
    all_bands = batch * band.GROUPS * bands
    # A long stretch pays for its set-up once, but the GPU must still be filled several times over.
    stretch_tiles = min(
        max(all_bands * band.M_TILES * tiles // (16 * processor_count(device)), 1), most_tiles
    )
    stretches = ceil_div(tiles, stretch_tiles)
    launch = Launch(
        convolve_kernel, (all_bands * stretches, band.M_TILES),
        source_strides=grad_strides or scores_strides, scores_strides=scores_strides,
        target_strides=(channels * side * side, side * side, side, 1),
        source_length=source_length, target_length=side, bands=bands, stretches=stretches,
        stretch_tiles=stretch_tiles, BAND=band.as_argument(), SPARSE=sparse, MEAN_PARTS=mean_parts,
        num_warps=warps, num_stages=STAGES, **early_launch(device),
    )  # fmt: skip
    return band, launch, (batch, channels, side, side)
