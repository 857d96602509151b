"""Convolve one causal matrix into another: the output and, with the band transposed, the scores' gradient.

A program owns one tile of a band of rows of one group's channels. It reads the source with wide loads and
multiplies by the banded matrix of band.py. Forward, the source becomes probabilities on its way in. Backward,
the product is the probabilities' gradient, and becomes the scores' on its way out. Beyond the diagonal
nothing is read.

0 · NaN is NaN, so the banded matrix's zeros would carry a NaN or an infinity to outputs whose window does not
hold it. A program that meets one therefore computes its tile again, tap by tap.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.dependent_launch import early_launch, let_next_start, wait_for_previous
from kcli.kernels.common.numerics import all_finite, dot
from kcli.kernels.mta.scores.fragments import (
    RUN,
    as_cols_by_rows,
    from_cols_by_rows,
    load_for_each_warp,
    place_in_thread_order,
    summing_rows,
)
from kcli.kernels.mta.scores.tiles import (
    STAGES,
    Matrix,
    is_narrow,
    load_probs,
    load_shifted,
    load_source,
    load_stats,
    open_rows,
    prefetch,
    store_causal,
)
from kcli.kernels.mta.scores.toeplitz import Band, band_rows, count_bands, matrix_at, sources_of, targets_of
from kcli.kernels.runtime.device import ceil_div
from kcli.kernels.runtime.launch import Launch, remember

_WARPS = 4
_PREFETCH_DISTANCE = tl.constexpr(128)  # in programs; lines fetched much earlier leave L2 unused


class Tile(NamedTuple):
    """Where a program's tile lies."""

    batch: tl.tensor
    group: tl.tensor
    first_row: tl.tensor  # of the band
    m_tile: tl.tensor
    first_col: tl.tensor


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
    m_tile, index = tl.program_id(0) % BAND.M_TILES, tl.program_id(0) // BAND.M_TILES
    first_row, last_row = band_rows(index // tiles % bands, BAND)
    batch, group = index // tiles // bands // BAND.GROUPS, index // tiles // bands % BAND.GROUPS
    tile = Tile(batch, group, first_row, m_tile, index % tiles * BLOCK_COLS)
    source = Matrix(source_ptr, source_strides, source_length)
    target = Matrix(target_ptr, target_strides, target_length)
    ROW_SPACING: tl.constexpr = 1 if BAND.TRANSPOSED else BAND.ROW_STRIDE
    COL_SPACING: tl.constexpr = 1 if BAND.TRANSPOSED else BAND.COL_STRIDE
    every_m = tl.arange(0, BAND.BLOCK_M)[:, None]
    every_col = tile.first_col + tl.arange(0, BLOCK_COLS)[None, :]

    wait_for_previous(EARLY)
    let_next_start(EARLY)
    if tile.first_col > last_row // ROW_SPACING * COL_SPACING:
        channel, row = targets_of(m_tile * BAND.BLOCK_M + every_m, group, first_row, BAND)
        store_causal(open_rows(target, batch, channel, row, ROW_SPACING), every_col, 0.0, COL_SPACING)
        return

    if BAND.TRANSPOSED:
        all_scores = Matrix(scores_ptr, scores_strides, target_length)
        _prefetch_later_tile(source, all_scores, tile, tiles, BAND, BLOCK_COLS)
    for TAP_BY_TAP in tl.static_range(2):
        if TAP_BY_TAP:
            tl.debug_barrier()  # its stores replace the first ones
            m, cols = every_m, every_col
            result = _tap_by_tap(source, stats_ptr, matrix_ptr, tile, m, cols, BAND, SPARSE)
        else:
            m, cols = summing_rows(BAND.BLOCK_M, BLOCK_COLS)
            cols += tile.first_col
            result = _by_products(source, stats_ptr, matrix_ptr, tile, BAND, SPARSE, NARROW, BLOCK_COLS)
        channels, rows = targets_of(m_tile * BAND.BLOCK_M + m, group, first_row, BAND)
        if BAND.TRANSPOSED:
            planes = batch * (BAND.GROUPS * BAND.TARGETS) + channels
            scores = open_rows(all_scores, batch, channels, rows)
            stats = load_stats(stats_ptr, planes, scores, SPARSE)
            probs = load_probs(scores, cols, stats, NARROW and not TAP_BY_TAP)
            mean_ptrs = means_ptr + (planes.to(tl.int64) * target_length + rows) * MEAN_PARTS
            mean = tl.zeros(rows.shape, tl.float32)
            for part in range(MEAN_PARTS):
                mean += tl.load(mean_ptrs + part, mask=scores.last >= 0, other=0.0)
            result = _to_scores_grad(result - (mean * stats[1] if SPARSE else mean), probs, SPARSE)
        elif bias_ptr is not None:
            result += tl.load(bias_ptr + channels).to(tl.float32)
        store_causal(open_rows(target, batch, channels, rows, ROW_SPACING), cols, result, COL_SPACING)
        if not TAP_BY_TAP and all_finite(
            result if BAND.TRANSPOSED else _last_stats(source, stats_ptr, tile, BAND, SPARSE)
        ):
            return


@triton.jit
def _prefetch_later_tile(
    grad: Matrix, scores: Matrix, tile: Tile, tiles: tl.tensor, BAND: tl.constexpr, BLOCK_COLS: tl.constexpr
) -> None:
    """Backward, a program waits for memory twice, and has no registers to spare for loading early."""
    LINES: tl.constexpr = BLOCK_COLS // 64  # cache lines in a row of 16-bit values
    thread = tl.arange(0, 32 * LINES)[:, None]
    first_row = tile.first_row + _PREFETCH_DISTANCE // (tiles * BAND.M_TILES) * BAND.ROWS
    cols = tile.first_col + thread % LINES * 64
    if BAND.ROW_STRIDE == 1 and BAND.COL_STRIDE == 1:
        channels, rows = sources_of(thread // LINES, tile.group, first_row, BAND)
        prefetch(open_rows(grad, tile.batch, channels, rows), cols)
    channels, rows = targets_of(thread // LINES, tile.group, first_row, BAND)
    prefetch(open_rows(scores, tile.batch, channels, rows), cols)


@triton.jit
def _open_source(
    source: Matrix, stats_ptr: tl.tensor, tile: Tile, k: tl.tensor, BAND: tl.constexpr, SPARSE: tl.constexpr
) -> tl.tuple:
    """The band's source rows k and, forward, their statistics."""
    channels, indices = sources_of(k, tile.group, tile.first_row, BAND)
    rows = open_rows(source, tile.batch, channels, indices, BAND.ROW_STRIDE if BAND.TRANSPOSED else 1)
    stats: tl.tuple = ()
    if not BAND.TRANSPOSED:
        stats = load_stats(stats_ptr, tile.batch * (BAND.GROUPS * BAND.SOURCES) + channels, rows, SPARSE)
    return rows, stats


@triton.jit
def _last_stats(
    source: Matrix, stats_ptr: tl.tensor, tile: Tile, BAND: tl.constexpr, SPARSE: tl.constexpr
) -> tl.tensor:
    """A bad score shows in its row's last statistic. Unlike the result, each warp can check these alone."""
    total = tl.zeros([BAND.BLOCK_K, 1], tl.float32)
    for k_tile in range(BAND.K_TILES):
        k = k_tile * BAND.BLOCK_K + tl.arange(0, BAND.BLOCK_K)[:, None]
        _, stats = _open_source(source, stats_ptr, tile, k, BAND, SPARSE)
        total += stats[len(stats) - 1]
    return total


@triton.jit
def _by_products(
    source: Matrix,
    stats_ptr: tl.tensor,
    matrix_ptr: tl.tensor,
    tile: Tile,
    BAND: tl.constexpr,
    SPARSE: tl.constexpr,
    NARROW: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> tl.tensor:
    # A product for each warp compiles to mma.sync. One for all would use wgmma, which is not safe here: where
    # several wgmma share an operand with constant registers, ptxas 13.3 and 13.4 can leave those unset.
    product = tl.zeros([BLOCK_COLS // 64, 64, BAND.BLOCK_M], tl.float32)
    for step in range(BAND.K_TILES * BAND.PASSES):
        k, cols = summing_rows(BAND.BLOCK_K, BLOCK_COLS)
        cols += tile.first_col + step % BAND.PASSES * (RUN * BAND.COL_DILATION)
        k += step // BAND.PASSES * BAND.BLOCK_K
        rows, stats = _open_source(source, stats_ptr, tile, k, BAND, SPARSE)
        shifted = load_shifted(rows, cols, stats, BAND, NARROW)
        for tap in tl.static_range(BAND.TAPS):
            tap_ptr = matrix_at(matrix_ptr, tile.group, tile.m_tile, step, tap, BAND)
            matrix = load_for_each_warp(tap_ptr, product.shape[0], BAND.BLOCK_K, BAND.BLOCK_M)
            product = dot(as_cols_by_rows(shifted[tap], BLOCK_COLS).to(matrix.dtype), matrix, product)
    return from_cols_by_rows(product)


@triton.jit
def _tap_by_tap(
    source: Matrix,
    stats_ptr: tl.tensor,
    matrix_ptr: tl.tensor,
    tile: Tile,
    m: tl.tensor,
    cols: tl.tensor,
    BAND: tl.constexpr,
    SPARSE: tl.constexpr,
) -> tl.tensor:
    """The same values, slowly, from nothing but each one's window."""
    # The rows that only pad the tile repeat the band's last.
    first_k = tl.minimum((tile.m_tile * BAND.BLOCK_M + m) // BAND.TARGETS, BAND.ROWS - 1) * BAND.SOURCES
    result = tl.zeros([m.numel, cols.numel], tl.float32)
    for index in range(BAND.SOURCES * BAND.KERNEL_ROWS * BAND.KERNEL_COLS):
        k, tap = first_k + index // BAND.KERNEL_COLS, index % BAND.KERNEL_COLS
        rows, stats = _open_source(source, stats_ptr, tile, k, BAND, SPARSE)
        values = load_source(rows, cols + (tap * BAND.COL_DILATION - BAND.LEFT), stats, BAND, NARROW=False)
        step = k // BAND.BLOCK_K * BAND.PASSES + tap // BAND.TAPS
        tap_ptr = matrix_at(matrix_ptr, tile.group, tile.m_tile, step, tap % BAND.TAPS, BAND)
        place = m * BAND.BLOCK_K + place_in_thread_order(k % BAND.BLOCK_K, BAND.BLOCK_K)
        result += values * tl.load(tap_ptr + place).to(tl.float32)
    return result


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
        band, scores.shape, scores.stride(), None, out_length, stats.shape[3] == 3, 0, scores.itemsize,
        scores.device,
    )  # fmt: skip
    out = matrix.new_empty(shape)
    launch(scores, out, matrix, stats, bias, None, None)
    return out


def scores_grad(
    grad_out: Tensor, scores: Tensor, stats: Tensor, means: Tensor, matrix: Tensor, band: Band
) -> Tensor:
    launch, shape = _prepare(
        band, grad_out.shape, grad_out.stride(), scores.stride(), scores.shape[3], stats.shape[3] == 3,
        means.shape[3], scores.itemsize, scores.device,
    )  # fmt: skip
    grad = scores.new_empty(shape)
    launch(grad_out, grad, matrix, stats, None, scores, means)
    return grad


def _register_limit(band: Band, narrow: bool, itemsize: int) -> int | None:
    """With wide loads, these tiles need little over 128. That limit fits a fourth program on a processor."""
    return 128 if band.BLOCK_M == 16 and band.TAPS <= 5 and itemsize == 2 and not narrow else None


@remember
def _prepare(
    band: Band,
    source_shape: torch.Size,
    source_strides: tuple[int, ...],
    scores_strides: tuple[int, ...] | None,
    side: int,
    sparse: bool,
    mean_parts: int,
    itemsize: int,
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
        num_warps=_WARPS, maxnreg=_register_limit(band, narrow, itemsize), num_stages=STAGES,
        **early_launch(device),
    )  # fmt: skip
    return launch, (batch, channels, side, side)
