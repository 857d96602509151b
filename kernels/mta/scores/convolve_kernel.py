"""Convolve one causal matrix into another: the output or, transposed, the scores' gradient.

A CTA owns one tile of a row block of one group's channels. It reads the source with vectorised loads, and
multiplies it by the Toeplitz matrix (toeplitz.py). Forward, the prologue turns scores into probabilities.
Backward, the epilogue turns the probabilities' gradient into the scores'. Nothing above the diagonal is read.

0 · NaN is NaN, so the Toeplitz matrix's zeros would carry a NaN or an infinity to outputs whose window does
not hold it. A CTA that meets one computes its tile again, by direct convolution.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from kcli.kernels.common.dependent_launch import pdl_launch_dependents, pdl_wait
from kcli.kernels.common.numerics import all_finite, dot
from kcli.kernels.mta.scores.fragments import (
    VECTOR,
    as_cols_by_rows,
    from_cols_by_rows,
    in_row_order,
    load_per_warp,
    reduced_rows,
    thread_order_of,
)
from kcli.kernels.mta.scores.tiles import (
    Matrix,
    Strides,
    load_probs,
    load_shifted,
    load_source,
    load_stats,
    open_rows,
    prefetch,
    store_causal,
)
from kcli.kernels.mta.scores.toeplitz import (
    row_range,
    sources_of,
    targets_of,
    toeplitz_at,
)

_PREFETCH_DISTANCE = tl.constexpr(128)  # in CTAs; lines fetched much earlier are evicted unused


class Tile(NamedTuple):
    """Where a CTA's tile lies."""

    batch: tl.tensor
    group: tl.tensor
    first_row: tl.tensor  # of the row block
    m_tile: tl.tensor
    first_col: tl.tensor


@triton.jit(do_not_specialize=["row_blocks", "tiles"])
def convolve_kernel(
    source_ptr: tl.tensor,
    target_ptr: tl.tensor,
    toeplitz_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    bias_ptr: tl.tensor,  # forward; or None
    scores_ptr: tl.tensor,  # backward
    means_ptr: tl.tensor,  # backward: [B, C_in, L, MEAN_PARTS], from weight_grad.py
    source_strides: Strides,
    target_strides: Strides,
    scores_strides: Strides,  # backward
    source_length: tl.tensor,
    target_length: tl.tensor,
    row_blocks: tl.tensor,
    tiles: tl.tensor,
    GEMM: tl.constexpr,
    SPARSE: tl.constexpr,
    UNALIGNED: tl.constexpr,
    MEAN_PARTS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    m_tile, index = tl.program_id(0) % GEMM.M_TILES, tl.program_id(0) // GEMM.M_TILES
    first_row, last_row = row_range(index // tiles % row_blocks, GEMM)
    batch, group = index // tiles // row_blocks // GEMM.GROUPS, index // tiles // row_blocks % GEMM.GROUPS
    tile = Tile(batch, group, first_row, m_tile, index % tiles * BLOCK_COLS)
    source = Matrix(source_ptr, source_strides, source_length)
    target = Matrix(target_ptr, target_strides, target_length)
    ROW_SPACING: tl.constexpr = 1 if GEMM.TRANSPOSED else GEMM.ROW_STRIDE
    COL_SPACING: tl.constexpr = 1 if GEMM.TRANSPOSED else GEMM.COL_STRIDE
    every_m = tl.arange(0, GEMM.BLOCK_M)[:, None]
    every_col = tile.first_col + tl.arange(0, BLOCK_COLS)[None, :]

    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    if tile.first_col > last_row // ROW_SPACING * COL_SPACING:
        channel, row = targets_of(m_tile * GEMM.BLOCK_M + every_m, group, first_row, GEMM)
        store_causal(open_rows(target, batch, channel, row, ROW_SPACING), every_col, 0.0, COL_SPACING)
        return

    if GEMM.TRANSPOSED:
        all_scores = Matrix(scores_ptr, scores_strides, target_length)
        _prefetch_later_tile(source, all_scores, tile, tiles, GEMM, BLOCK_COLS)
    for DIRECT in tl.static_range(2):
        if DIRECT:
            tl.debug_barrier()  # its stores replace the first ones
            m, cols = every_m, every_col
            result = _direct(source, stats_ptr, toeplitz_ptr, tile, m, cols, GEMM, SPARSE)
        else:
            m, cols = reduced_rows(GEMM.BLOCK_M, BLOCK_COLS)
            cols += tile.first_col
            result = _by_mma(source, stats_ptr, toeplitz_ptr, tile, GEMM, SPARSE, UNALIGNED, BLOCK_COLS)
        channels, rows = targets_of(m_tile * GEMM.BLOCK_M + m, group, first_row, GEMM)
        if GEMM.TRANSPOSED:
            planes = batch * (GEMM.GROUPS * GEMM.TARGETS) + channels
            scores = open_rows(all_scores, batch, channels, rows)
            stats = load_stats(stats_ptr, planes, scores, SPARSE)
            probs = load_probs(scores, cols, stats, UNALIGNED and not DIRECT)
            mean_ptrs = means_ptr + (planes.to(tl.int64) * target_length + rows) * MEAN_PARTS
            mean = tl.zeros(rows.shape, tl.float32)
            for part in range(MEAN_PARTS):
                mean += tl.load(mean_ptrs + part, mask=scores.last >= 0, other=0.0)
            result = _to_scores_grad(result - (mean * stats.normaliser if SPARSE else mean), probs, SPARSE)
        elif bias_ptr is not None:
            result += tl.load(bias_ptr + channels).to(tl.float32)
        stored = result
        if UNALIGNED and not DIRECT:  # element by element, so a warp's stores should lie along one row
            channels, rows = targets_of(m_tile * GEMM.BLOCK_M + every_m, group, first_row, GEMM)
            cols, stored = every_col, in_row_order(result.to(target_ptr.dtype.element_ty), BLOCK_COLS)
        store_causal(open_rows(target, batch, channels, rows, ROW_SPACING), cols, stored, COL_SPACING)
        if not DIRECT and all_finite(
            result if GEMM.TRANSPOSED else _last_stats(source, stats_ptr, tile, GEMM, SPARSE)
        ):
            return


@triton.jit
def _prefetch_later_tile(
    grad: Matrix, scores: Matrix, tile: Tile, tiles: tl.tensor, GEMM: tl.constexpr, BLOCK_COLS: tl.constexpr
) -> None:
    """Backward, a CTA stalls on memory twice, and has no registers for early loads: so prefetch to L2."""
    LINES: tl.constexpr = BLOCK_COLS // 64  # cache lines in a row of 16-bit values
    thread = tl.arange(0, 32 * LINES)[:, None]
    first_row = tile.first_row + _PREFETCH_DISTANCE // (tiles * GEMM.M_TILES) * GEMM.ROWS
    cols = tile.first_col + thread % LINES * 64
    if GEMM.ROW_STRIDE == 1 and GEMM.COL_STRIDE == 1:
        channels, rows = sources_of(thread // LINES, tile.group, first_row, GEMM)
        prefetch(open_rows(grad, tile.batch, channels, rows), cols)
    channels, rows = targets_of(thread // LINES, tile.group, first_row, GEMM)
    prefetch(open_rows(scores, tile.batch, channels, rows), cols)


@triton.jit
def _open_source(
    source: Matrix, stats_ptr: tl.tensor, tile: Tile, k: tl.tensor, GEMM: tl.constexpr, SPARSE: tl.constexpr
) -> tl.tuple:
    """The row block's source rows k and, forward, their statistics."""
    channels, indices = sources_of(k, tile.group, tile.first_row, GEMM)
    rows = open_rows(source, tile.batch, channels, indices, GEMM.ROW_STRIDE if GEMM.TRANSPOSED else 1)
    stats: tl.tuple = ()
    if not GEMM.TRANSPOSED:
        stats = load_stats(stats_ptr, tile.batch * (GEMM.GROUPS * GEMM.SOURCES) + channels, rows, SPARSE)
    return rows, stats


@triton.jit
def _last_stats(
    source: Matrix, stats_ptr: tl.tensor, tile: Tile, GEMM: tl.constexpr, SPARSE: tl.constexpr
) -> tl.tensor:
    """A non-finite score shows in its row's last statistic. Checking those does not cross warps."""
    total = tl.zeros([GEMM.BLOCK_K, 1], tl.float32)
    for k_tile in range(GEMM.K_TILES):
        k = k_tile * GEMM.BLOCK_K + tl.arange(0, GEMM.BLOCK_K)[:, None]
        _, stats = _open_source(source, stats_ptr, tile, k, GEMM, SPARSE)
        total += stats[len(stats) - 1]
    return total


@triton.jit
def _by_mma(
    source: Matrix,
    stats_ptr: tl.tensor,
    toeplitz_ptr: tl.tensor,
    tile: Tile,
    GEMM: tl.constexpr,
    SPARSE: tl.constexpr,
    UNALIGNED: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> tl.tensor:
    # A batched dot, one for each warp, compiles to mma.sync. A single dot would use wgmma, which is unsafe
    # here: where several wgmma share an operand with constant registers, ptxas 13.3 and 13.4 can leave those
    # unset.
    product = tl.zeros([BLOCK_COLS // 64, 64, GEMM.BLOCK_M], tl.float32)
    for step in range(GEMM.K_TILES * GEMM.PASSES):
        k, cols = reduced_rows(GEMM.BLOCK_K, BLOCK_COLS)
        cols += tile.first_col + step % GEMM.PASSES * (VECTOR * GEMM.COL_DILATION)
        k += step // GEMM.PASSES * GEMM.BLOCK_K
        rows, stats = _open_source(source, stats_ptr, tile, k, GEMM, SPARSE)
        shifted = load_shifted(rows, cols, stats, GEMM, UNALIGNED)
        for tap in tl.static_range(GEMM.TAPS):
            tap_ptr = toeplitz_at(toeplitz_ptr, tile.group, tile.m_tile, step, tap, GEMM)
            toeplitz = load_per_warp(tap_ptr, product.shape[0], GEMM.BLOCK_K, GEMM.BLOCK_M)
            product = dot(as_cols_by_rows(shifted[tap], BLOCK_COLS).to(toeplitz.dtype), toeplitz, product)
    return from_cols_by_rows(product)


@triton.jit
def _direct(
    source: Matrix,
    stats_ptr: tl.tensor,
    toeplitz_ptr: tl.tensor,
    tile: Tile,
    m: tl.tensor,
    cols: tl.tensor,
    GEMM: tl.constexpr,
    SPARSE: tl.constexpr,
) -> tl.tensor:
    """Direct convolution: slow, but each output reads only its own window."""
    # The rows that only pad the tile repeat the row block's last.
    first_k = tl.minimum((tile.m_tile * GEMM.BLOCK_M + m) // GEMM.TARGETS, GEMM.ROWS - 1) * GEMM.SOURCES
    result = tl.zeros([m.numel, cols.numel], tl.float32)
    for index in range(GEMM.SOURCES * GEMM.KERNEL_ROWS * GEMM.KERNEL_COLS):
        k, tap = first_k + index // GEMM.KERNEL_COLS, index % GEMM.KERNEL_COLS
        rows, stats = _open_source(source, stats_ptr, tile, k, GEMM, SPARSE)
        values = load_source(rows, cols + (tap * GEMM.COL_DILATION - GEMM.LEFT), stats, GEMM, UNALIGNED=False)
        step = k // GEMM.BLOCK_K * GEMM.PASSES + tap // GEMM.TAPS
        tap_ptr = toeplitz_at(toeplitz_ptr, tile.group, tile.m_tile, step, tap % GEMM.TAPS, GEMM)
        position = m * GEMM.BLOCK_K + thread_order_of(k % GEMM.BLOCK_K, GEMM.BLOCK_K)
        result += values * tl.load(tap_ptr + position).to(tl.float32)
    return result


@triton.jit
def _to_scores_grad(centred: tl.tensor, probs: tl.tensor, SPARSE: tl.constexpr) -> tl.tensor:
    """`centred` is the probabilities' gradient minus its row's mean."""
    slope = (probs > 0).to(tl.float32) if SPARSE else probs
    # Where a probability is 1, its gradient equals the mean. They round differently, so force the 0.
    return centred * tl.where(probs == 1, 0.0, slope)
