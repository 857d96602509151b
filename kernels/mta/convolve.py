"""Convolve one causal matrix into another: the output and, with the band transposed, the scores' gradient.

A program owns one tile of a band of rows of one group's channels. It reads the source with wide loads and
multiplies by the banded matrix of band.py. Forward, the source becomes probabilities on its way in. Backward,
the product is the probabilities' gradient, and becomes the scores' on its way out. Beyond the diagonal
nothing is read.

0 · NaN is NaN, so the banded matrix's zeros would carry a NaN to rows whose window does not hold it. It is
therefore kept out of the product, and added to the right rows afterwards: forward from the rows' statistics,
and backward with their mean gradients.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.launch import ceil_div
from kcli.kernels.common.numerics import dot
from kcli.kernels.common.overlap import early_launch, let_next_start, wait_for_previous
from kcli.kernels.common.prepared import Launch, remember
from kcli.kernels.mta.band import Band, band_rows, count_bands, matrix_at, sources_of, targets_of
from kcli.kernels.mta.fragments import (
    RUN,
    as_cols_by_rows,
    from_cols_by_rows,
    load_for_each_warp,
    summing_rows,
)
from kcli.kernels.mta.tiles import (
    STAGES,
    Rows,
    is_narrow,
    load_probs,
    load_shifted,
    load_stats,
    open_rows,
    store_causal,
)

_WARPS = 4


@triton.jit(do_not_specialize=["bands", "tiles"])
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
    scores_strides: tl.tuple,  # backward
    source_length: tl.tensor,
    target_length: tl.tensor,
    bands: tl.tensor,
    tiles: tl.tensor,
    BAND: tl.constexpr,
    SPARSE: tl.constexpr,
    NARROW: tl.constexpr,
    MEAN_PARTS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    m_tile, tile = tl.program_id(0) % BAND.M_TILES, tl.program_id(0) // BAND.M_TILES
    first_col = tile % tiles * BLOCK_COLS
    first_row, last_row = band_rows(tile // tiles % bands, BAND)
    batch, group = tile // tiles // bands // BAND.GROUPS, tile // tiles // bands % BAND.GROUPS

    ROW_SPACING: tl.constexpr = 1 if BAND.TRANSPOSED else BAND.ROW_STRIDE
    COL_SPACING: tl.constexpr = 1 if BAND.TRANSPOSED else BAND.COL_STRIDE
    m, cols = summing_rows(BAND.BLOCK_M, BLOCK_COLS)
    channels, rows = targets_of(m_tile * BAND.BLOCK_M + m, group, first_row, BAND)
    cols += first_col
    target = open_rows(target_ptr, target_strides, target_length, batch, channels, rows, ROW_SPACING)

    wait_for_previous(EARLY)
    let_next_start(EARLY)
    if first_col > last_row // ROW_SPACING * COL_SPACING:
        store_causal(target, cols, 0.0, COL_SPACING)
        return

    # A product for each warp compiles to mma.sync. One for all would use wgmma, which is not safe here: where
    # several wgmma share an operand with constant registers, ptxas 13.3 and 13.4 can leave those unset.
    product = tl.zeros([BLOCK_COLS // 64, 64, BAND.BLOCK_M], tl.float32)
    has_nan = tl.zeros([BAND.BLOCK_K * BLOCK_COLS // RUN, 1], tl.int32)
    for step in range(BAND.K_TILES * BAND.PASSES):
        k, source_cols = summing_rows(BAND.BLOCK_K, BLOCK_COLS)
        source_channels, source_rows = sources_of(
            step // BAND.PASSES * BAND.BLOCK_K + k, group, first_row, BAND
        )
        source_cols += first_col + step % BAND.PASSES * (RUN * BAND.COL_DILATION)
        source = open_rows(
            source_ptr, source_strides, source_length, batch, source_channels, source_rows,
            BAND.ROW_STRIDE if BAND.TRANSPOSED else 1,
        )  # fmt: skip
        source_stats: tl.tuple = ()
        if not BAND.TRANSPOSED:
            source_stats = load_stats(
                stats_ptr, batch * (BAND.GROUPS * BAND.SOURCES) + source_channels, source, SPARSE
            )
            source, source_stats, is_nan = _without_nan_rows(source, source_stats)
            has_nan |= is_nan.to(tl.int32)
        shifted = load_shifted(source, source_cols, source_stats, BAND, NARROW)
        for tap in tl.static_range(BAND.TAPS):
            tile_ptr = matrix_at(matrix_ptr, group, m_tile, step, tap, BAND)
            matrix = load_for_each_warp(tile_ptr, product.shape[0], BAND.BLOCK_K, BAND.BLOCK_M)
            values = shifted[tap]
            if BAND.TRANSPOSED:
                values = tl.where(tl.abs(values) < float("inf"), values, 0.0)
            product = dot(as_cols_by_rows(values, BLOCK_COLS).to(matrix.dtype), matrix, product)
    result = from_cols_by_rows(product)

    if BAND.TRANSPOSED:
        planes = batch * (BAND.GROUPS * BAND.TARGETS) + channels
        scores = open_rows(scores_ptr, scores_strides, target_length, batch, channels, rows)
        stats = load_stats(stats_ptr, planes, scores, SPARSE)
        probs = load_probs(scores, cols, stats, NARROW)
        mean_ptrs = means_ptr + (planes.to(tl.int64) * target_length + rows) * MEAN_PARTS
        mean = tl.zeros(rows.shape, tl.float32)
        for part in range(MEAN_PARTS):
            mean += tl.load(mean_ptrs + part, mask=target.last >= 0, other=0.0)
        result = _to_scores_grad(result - (mean * stats[1] if SPARSE else mean), probs, SPARSE)
    else:
        offset = tl.zeros(rows.shape, tl.float32)
        if bias_ptr is not None:
            offset = tl.load(bias_ptr + channels).to(tl.float32)
        if tl.max(has_nan) > 0:
            offset += _nan_in_window(stats_ptr, source_length, batch, group, rows, BAND, SPARSE)
        result += offset
    store_causal(target, cols, result, COL_SPACING)


@triton.jit
def _without_nan_rows(rows: Rows, stats: tl.tuple) -> tl.tuple:
    """Rows and statistics that give zeros where the probabilities are NaN; and which rows those are."""
    is_nan = stats[len(stats) - 1] != stats[len(stats) - 1]
    finite: tl.tuple = ()
    for index in tl.static_range(len(stats)):
        finite = finite + (tl.where(is_nan, 0.0, stats[index]),)
    last = tl.where(is_nan, -1, rows.last)
    return Rows(rows.pointers, last, rows.end, rows.length, rows.stride_col), finite, is_nan


@triton.jit
def _nan_in_window(
    stats_ptr: tl.tensor,
    length: tl.tensor,
    batch: tl.tensor,
    group: tl.tensor,
    rows: tl.tensor,
    BAND: tl.constexpr,
    SPARSE: tl.constexpr,
) -> tl.tensor:
    """NaN for each of these output rows that reads a row of NaN probabilities, and 0 for the others."""
    total = tl.zeros(rows.shape, tl.float32)
    for index in range(BAND.SOURCES * BAND.KERNEL_ROWS):
        plane = (batch * BAND.GROUPS + group) * BAND.SOURCES + index % BAND.SOURCES
        read = rows - BAND.TOP + index // BAND.SOURCES * BAND.ROW_DILATION
        last_stat = stats_ptr + (plane.to(tl.int64) * length + read) * (2 + SPARSE) + (1 + SPARSE)
        total += 0.0 * tl.load(last_stat, mask=(read >= 0) & (read < length), other=0.0)
    return total


@triton.jit
def _to_scores_grad(centred: tl.tensor, probs: tl.tensor, SPARSE: tl.constexpr) -> tl.tensor:
    """From the probabilities' gradient less its row's mean."""
    slope = (probs > 0).to(tl.float32) if SPARSE else probs
    # A key that holds its whole row is the mean. The two were rounded differently, and would not cancel.
    return centred * tl.where(probs == 1, 0.0, slope)


def convolve_probs(
    scores: Tensor, stats: Tensor, matrix: Tensor, bias: Tensor | None, band: Band, out_length: int
) -> Tensor:
    """The convolution of the probabilities, in the matrix's dtype, with zeros above the diagonal."""
    launch, shape = _prepare(
        band, scores.shape, scores.stride(), None, out_length, stats.shape[3] == 3, 0, scores.device
    )
    out = matrix.new_empty(shape)
    launch(scores, out, matrix, stats, bias, None, None)
    return out


def scores_grad(
    grad_out: Tensor, scores: Tensor, stats: Tensor, means: Tensor, matrix: Tensor, band: Band
) -> Tensor:
    launch, shape = _prepare(
        band, grad_out.shape, grad_out.stride(), scores.stride(), scores.shape[3], stats.shape[3] == 3,
        means.shape[3], scores.device,
    )  # fmt: skip
    grad = scores.new_empty(shape)
    launch(grad_out, grad, matrix, stats, None, scores, means)
    return grad


def _register_limit(band: Band, narrow: bool) -> int | None:
    """With wide loads, this tile needs little over 128. That limit fits a fourth program on a processor."""
    return 128 if (band.BLOCK_M, band.BLOCK_K) == (16, 32) and not narrow else None


@remember
def _prepare(
    band: Band,
    source_shape: torch.Size,
    source_strides: tuple[int, ...],
    scores_strides: tuple[int, ...] | None,
    side: int,
    sparse: bool,
    mean_parts: int,
    device: torch.device,
) -> tuple[Launch, tuple[int, ...]]:
    batch, _, source_length, _ = source_shape
    rows = cols = side
    if not band.TRANSPOSED:
        rows, cols = (side - 1) * band.ROW_STRIDE + 1, (side - 1) * band.COL_STRIDE + 1
    channels, block_cols = band.GROUPS * band.TARGETS, 64 * _WARPS
    bands, tiles = count_bands(band, rows), ceil_div(cols, block_cols)
    narrow = is_narrow(source_length, side) if band.TRANSPOSED else is_narrow(source_length)
    launch = Launch(
        convolve_kernel, (batch * band.GROUPS * bands * tiles * band.M_TILES,),
        source_strides=source_strides, scores_strides=scores_strides,
        target_strides=(channels * side * side, side * side, side, 1),
        source_length=source_length, target_length=side, bands=bands, tiles=tiles,
        BAND=band.as_argument(), SPARSE=sparse, NARROW=narrow, MEAN_PARTS=mean_parts, BLOCK_COLS=block_cols,
        num_warps=_WARPS, maxnreg=_register_limit(band, narrow), num_stages=STAGES,
        **early_launch(device),
    )  # fmt: skip
    return launch, (batch, channels, side, side)
