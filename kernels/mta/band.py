"""The convolution as matrix products over a band of rows.

Take a band of target rows, and the source rows that they read. Number the target's (row, channel) pairs m and
the source's k. For each tap along the keys, the band is then one product,

    target[m, col] += matrix[tap, m, k] · source[k, col + tap − left],

where the banded matrix holds weight[channel of m, channel of k, row of k − row of m, tap], and zero where
that row offset is outside the kernel. The zeros are wasted work, but they fill the tensor cores' tiles
however few the channels are, and let a source row be loaded once for all the target rows that read it.
"""

import functools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.launch import COMPILER_OPTIONS, ceil_div
from kcli.kernels.mta.tiles import RUN


class Band(NamedTuple):
    """The compile-time shape of one group's products."""

    TARGETS: int  # channels of a group
    SOURCES: int
    KERNEL_ROWS: int
    KERNEL_COLS: int
    ROWS: int  # target rows in a band
    BLOCK_M: int
    BLOCK_K: int
    M_TILES: int
    K_TILES: int
    TAPS: int  # taps that share one load of the source
    PASSES: int  # such loads that cover the kernel's width


@functools.cache
def plan_band(
    targets: int, sources: int, kernel_rows: int, kernel_cols: int, block_m: int, block_k: int
) -> Band:
    def k_tiles(rows: int) -> int:
        return ceil_div((rows + kernel_rows - 1) * sources, block_k)

    rows = min(range(max(1, block_m // targets), 0, -1), key=lambda rows: k_tiles(rows) / rows)
    taps = min(kernel_cols, RUN.value)  # each pass starts a whole run further on, and so stays aligned
    return Band(
        targets, sources, kernel_rows, kernel_cols, rows, block_m, block_k,
        ceil_div(rows * targets, block_m), k_tiles(rows), taps, ceil_div(kernel_cols, taps),
    )  # fmt: skip


@triton.jit
def band_matrix_kernel(
    weight_ptr: tl.tensor,
    matrix_ptr: tl.tensor,
    stride_group: tl.tensor,
    stride_target: tl.tensor,
    stride_source: tl.tensor,
    stride_row: tl.tensor,
    stride_col: tl.tensor,
    FLIP: tl.constexpr,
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
) -> None:
    group, tile, tap = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    local_m = tl.arange(0, BLOCK_M)[:, None]
    local_k = tl.arange(0, BLOCK_K)[None, :]
    m = tile // K_TILES * BLOCK_M + local_m
    k = tile % K_TILES * BLOCK_K + local_k
    row, col = k // SOURCES - m // TARGETS, tap + tl.zeros_like(k)
    in_kernel = (row >= 0) & (row < KERNEL_ROWS) & (col < KERNEL_COLS)
    if FLIP:
        row, col = KERNEL_ROWS - 1 - row, KERNEL_COLS - 1 - col

    weight_ptr += group * stride_group + m % TARGETS * stride_target + k % SOURCES * stride_source
    values = tl.load(weight_ptr + row * stride_row + col * stride_col, mask=in_kernel, other=0.0)
    block = (group * tl.num_programs(1) + tile) * tl.num_programs(2) + tap
    tl.store(matrix_ptr + (block.to(tl.int64) * BLOCK_M + local_m) * BLOCK_K + local_k, values)


def band_matrix(weight: Tensor, groups: int, band: Band, *, transposed: bool) -> Tensor:
    """[groups, m tiles · k tiles, taps, BLOCK_M, BLOCK_K], for the convolution or for its transpose."""
    grid = (groups, band.M_TILES * band.K_TILES, band.PASSES * band.TAPS)
    matrix = weight.new_empty((*grid, band.BLOCK_M, band.BLOCK_K))
    stride_out, stride_in, *tap_strides = weight.stride()
    channel_strides = (stride_in, stride_out) if transposed else (stride_out, stride_in)
    band_matrix_kernel[grid](
        weight, matrix, len(weight) // groups * stride_out, *channel_strides, *tap_strides,
        FLIP=transposed, **band._asdict(), **COMPILER_OPTIONS,
    )  # fmt: skip
    return matrix
