"""The convolution as matrix products over a band of rows.

Take a band of target rows, and the source rows that they read. Number the target's (row, channel) pairs m and
the source's k. For each tap along the keys, the band is then one product,

    target[m, col] += matrix[tap, m, k] · source[k, col + tap · dilation − left],

where the banded matrix holds weight[channel of m, channel of k, row of k − row of m, tap], and zero where
that row offset is outside the kernel. The zeros are wasted work, but they fill the tensor cores' tiles
however few the channels are, and let a source row be loaded once for all the target rows that read it.
A band's rows lie one dilation apart, so dilation adds no zeros.

Forward, the source is the probabilities and the target the output. Backward, the band is transposed: the
source is the output's gradient, the target the probabilities', and the kernel is mirrored.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.dependent_launch import early_launch, let_next_start, wait_for_previous
from kcli.kernels.common.numerics import as_mask
from kcli.kernels.mta.scores.fragments import RUN, row_in_thread_order
from kcli.kernels.mta.scores.options import Convolution
from kcli.kernels.runtime.device import INTERPRETING, ceil_div
from kcli.kernels.runtime.launch import Launch, remember


class Band(NamedTuple):
    """The compile-time shape of one group's products."""

    TRANSPOSED: bool
    GROUPS: int
    TARGETS: int  # channels of a group
    SOURCES: int
    KERNEL_ROWS: int
    KERNEL_COLS: int
    TOP: int  # target (row, col) reads from source (row − TOP, col − LEFT) on
    LEFT: int
    ROW_STRIDE: int
    COL_STRIDE: int
    ROW_DILATION: int
    COL_DILATION: int
    ROWS: int  # target rows in a band
    BLOCK_M: int
    BLOCK_K: int
    M_TILES: int
    K_TILES: int
    TAPS: int  # taps that share one load of the source
    PASSES: int  # such loads that cover the kernel's width

    def as_argument(self) -> "Band":
        """The compiler needs each field marked as a constant. The interpreter needs plain integers."""
        return self if INTERPRETING else Band(*map(tl.constexpr, self))


@remember
def plan_band(weight_shape: torch.Size, conv: Convolution, itemsize: int, *, transposed: bool) -> Band:
    out_channels, sources, kernel_rows, kernel_cols = weight_shape
    targets, top, left = out_channels // conv.groups, conv.top, conv.left
    if transposed:
        targets, sources = sources, targets
        top, left = (kernel_rows - 1) * conv.row_dilation - top, (kernel_cols - 1) * conv.col_dilation - left
    block_m, block_k = _choose_tile(targets, sources, kernel_rows, kernel_cols, itemsize)

    def k_tiles(rows: int) -> int:
        return ceil_div((rows + kernel_rows - 1) * sources, block_k)

    rows = min(range(max(1, block_m // targets), 0, -1), key=lambda rows: k_tiles(rows) / rows)
    taps = min(kernel_cols, RUN.value)  # each pass starts whole runs further on, and so stays aligned
    return Band(
        transposed, conv.groups, targets, sources, kernel_rows, kernel_cols, top, left,
        conv.row_stride, conv.col_stride, conv.row_dilation, conv.col_dilation,
        rows, block_m, block_k, ceil_div(rows * targets, block_m), k_tiles(rows),
        taps, ceil_div(kernel_cols, taps),
    )  # fmt: skip


def _choose_tile(
    targets: int, sources: int, kernel_rows: int, kernel_cols: int, itemsize: int
) -> tuple[int, int]:
    """BLOCK_M and BLOCK_K, as measured on an H100. Registers bound them: each tap holds a source tile."""
    if INTERPRETING:
        return 64, 64  # its time follows the count of tiles, not their size
    overlap = (kernel_rows - 1) * sources  # what a band reads beyond its own rows
    if itemsize == 4 or kernel_cols > 3 or (overlap <= 4 and targets <= 2):
        return 16, 16
    band_fits = targets <= 16 and 16 // targets * sources + overlap <= 32
    return (16, 32) if band_fits else (32, 32)


def count_bands(band: Band, rows: int) -> int:
    return ceil_div(rows, band.ROWS * band.ROW_DILATION) * band.ROW_DILATION


@triton.jit
def band_rows(index: tl.tensor, BAND: tl.constexpr) -> tl.tuple:
    """The first and the last target row of a band."""
    first = index // BAND.ROW_DILATION * (BAND.ROWS * BAND.ROW_DILATION) + index % BAND.ROW_DILATION
    return first, first + (BAND.ROWS - 1) * BAND.ROW_DILATION


@triton.jit
def targets_of(m: tl.tensor, group: tl.tensor, first_row: tl.tensor, BAND: tl.constexpr) -> tl.tuple:
    """Channels and rows. Where the tile is larger than the band, the row is −1."""
    rows = first_row + m // BAND.TARGETS * BAND.ROW_DILATION
    return group * BAND.TARGETS + m % BAND.TARGETS, tl.where(m < BAND.ROWS * BAND.TARGETS, rows, -1)


@triton.jit
def sources_of(k: tl.tensor, group: tl.tensor, first_row: tl.tensor, BAND: tl.constexpr) -> tl.tuple:
    rows = first_row - BAND.TOP + k // BAND.SOURCES * BAND.ROW_DILATION
    in_band = k < (BAND.ROWS + BAND.KERNEL_ROWS - 1) * BAND.SOURCES
    return group * BAND.SOURCES + k % BAND.SOURCES, tl.where(in_band, rows, -1)


@triton.jit
def weight_index(
    m: tl.tensor, k: tl.tensor, tap: tl.tensor, group: tl.tensor, BAND: tl.constexpr
) -> tl.tuple:
    """Where matrix[tap, m, k] lies in the contiguous weight, and whether it is a weight at all."""
    row = k // BAND.SOURCES - m // BAND.TARGETS
    is_weight = (m < BAND.ROWS * BAND.TARGETS) & (row >= 0) & (row < BAND.KERNEL_ROWS)
    AREA: tl.constexpr = BAND.KERNEL_ROWS * BAND.KERNEL_COLS
    position = row * BAND.KERNEL_COLS + tap
    if BAND.TRANSPOSED:
        pair, position = k % BAND.SOURCES * BAND.TARGETS + m % BAND.TARGETS, AREA - 1 - position
    else:
        pair = m % BAND.TARGETS * BAND.SOURCES + k % BAND.SOURCES
    index = (group * (BAND.TARGETS * BAND.SOURCES) + pair) * AREA + position
    return index, is_weight & as_mask(tap < BAND.KERNEL_COLS)


@triton.jit
def band_matrix_kernel(
    weight_ptr: tl.tensor, matrix_ptr: tl.tensor, BAND: tl.constexpr, EARLY: tl.constexpr
) -> None:
    group, tile, tap = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    local_m, local_k = tl.arange(0, BAND.BLOCK_M)[:, None], tl.arange(0, BAND.BLOCK_K)[None, :]
    m = tile // BAND.K_TILES * BAND.BLOCK_M + local_m
    k = tile % BAND.K_TILES * BAND.BLOCK_K + row_in_thread_order(local_k, BAND.BLOCK_K)
    index, is_weight = weight_index(m, k, tap, group, BAND)
    block = (group * tl.num_programs(1) + tile) * tl.num_programs(2) + tap
    wait_for_previous(EARLY)
    let_next_start(EARLY)
    values = tl.load(weight_ptr + index, mask=is_weight, other=0.0)
    tl.store(matrix_ptr + (block.to(tl.int64) * BAND.BLOCK_M + local_m) * BAND.BLOCK_K + local_k, values)


@triton.jit
def matrix_at(
    matrix_ptr: tl.tensor,
    group: tl.tensor,
    m_tile: tl.tensor,
    step: tl.tensor,
    tap: tl.tensor,
    BAND: tl.constexpr,
) -> tl.tensor:
    """A tap's tile [BLOCK_M, BLOCK_K in thread order] in a step, which is k tile · PASSES + pass."""
    block = (group * BAND.M_TILES + m_tile) * (BAND.K_TILES * BAND.PASSES) + step
    return matrix_ptr + (block.to(tl.int64) * BAND.TAPS + tap) * (BAND.BLOCK_M * BAND.BLOCK_K)


@triton.jit
def load_matrix(tile_ptr: tl.tensor, BAND: tl.constexpr) -> tl.tensor:
    """[BLOCK_M, BLOCK_K], with k in its own order again."""
    tile = tl.load(tile_ptr + tl.arange(0, BAND.BLOCK_M * BAND.BLOCK_K))
    tile = tl.permute(tl.reshape(tile, [BAND.BLOCK_M, 4, BAND.BLOCK_K // 8, 2]), 0, 2, 1, 3)
    return tl.reshape(tile, [BAND.BLOCK_M, BAND.BLOCK_K])


def band_matrix(weight: Tensor, band: Band) -> Tensor:
    """The banded matrices of every group, tile by tile, in the order that `matrix_at` reads."""
    launch, size = _prepare(band, weight.device)
    matrix = weight.new_empty(size)
    launch(weight.contiguous(), matrix)
    return matrix


@remember
def _prepare(band: Band, device: torch.device) -> tuple[Launch, int]:
    groups, tiles, taps = band.GROUPS, band.M_TILES * band.K_TILES, band.PASSES * band.TAPS
    launch = Launch(
        band_matrix_kernel, (groups, tiles, taps), BAND=band.as_argument(), **early_launch(device)
    )
    return launch, groups * tiles * taps * band.BLOCK_M * band.BLOCK_K
