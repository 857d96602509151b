"""The convolution as GEMMs with a Toeplitz matrix, for one block of rows at a time.

Take a block of target rows, and the source rows that they read. Number the target's (row, channel) pairs m
and the source's k. For each tap along the keys, the row block is then one GEMM,

    target[m, col] += toeplitz[tap, m, k] · source[k, col + tap · dilation − left],

where toeplitz[tap, m, k] is weight[channel of m, channel of k, row of k − row of m, tap], or zero if that row
offset is outside the kernel. The zeros are wasted work. But they fill the MMA tiles however few the channels
are, and a source row is loaded once for all the target rows that read it. A block's rows lie one dilation
apart, so dilation adds no zeros.

Forward, the source is the probabilities and the target is the output. Backward, the convolution is
transposed: the source is the output's gradient, the target the probabilities', and the kernel is mirrored.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.dependent_launch import pdl_launch_dependents, pdl_wait
from kcli.kernels.mta.scores.config import gemm_config
from kcli.kernels.mta.scores.fragments import VECTOR, row_in_thread_order
from kcli.kernels.mta.scores.options import Convolution
from kcli.kernels.mta.scores.tiles import is_unaligned
from kcli.kernels.runtime.compat import as_constants, as_mask
from kcli.kernels.runtime.config import configured
from kcli.kernels.runtime.integers import ceil_div, next_power_of_2
from kcli.kernels.runtime.launch import Launch, compiler_options, pdl_options


class Gemm(NamedTuple):
    """The compile-time shape of one group's GEMMs."""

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
    TAPS: int  # taps that share one load of the source
    PASSES: int  # loads of the source that cover the kernel's width
    ROWS: int = 0  # target rows in a row block. From here on, the config decides
    BLOCK_M: int = 0
    BLOCK_K: int = 0
    M_TILES: int = 0
    K_TILES: int = 0


def plan_gemm(scores: Tensor, weight: Tensor, conv: Convolution, *, sparse: bool, transposed: bool) -> Gemm:
    length, itemsize, device = scores.shape[3], scores.itemsize, scores.device
    out_channels, sources, kernel_rows, kernel_cols = weight.shape
    targets, top, left = out_channels // conv.groups, conv.top, conv.left
    if transposed:
        targets, sources = sources, targets
        top, left = (kernel_rows - 1) * conv.row_dilation - top, (kernel_cols - 1) * conv.col_dilation - left
    taps = min(kernel_cols, VECTOR.value)  # each pass starts whole vectors further on, and so stays aligned
    untiled = Gemm(
        TRANSPOSED=transposed,
        GROUPS=conv.groups,
        TARGETS=targets,
        SOURCES=sources,
        KERNEL_ROWS=kernel_rows,
        KERNEL_COLS=kernel_cols,
        TOP=top,
        LEFT=left,
        ROW_STRIDE=conv.row_stride,
        COL_STRIDE=conv.col_stride,
        ROW_DILATION=conv.row_dilation,
        COL_DILATION=conv.col_dilation,
        TAPS=taps,
        PASSES=ceil_div(kernel_cols, taps),
    )
    unaligned = is_unaligned(length, conv.out_length) if transposed else is_unaligned(length)
    problem = gemm_problem(untiled, conv.out_length, itemsize)
    config = gemm_config(targets, sources, kernel_rows, kernel_cols, itemsize)
    block_m, block_k = configured(config, device, **problem, unaligned=unaligned, sparse=sparse)

    def k_tiles(rows: int) -> int:
        return ceil_div((rows + kernel_rows - 1) * sources, block_k)

    rows = min(range(max(1, block_m // targets), 0, -1), key=lambda rows: k_tiles(rows) / rows)
    m_tiles = ceil_div(rows * targets, block_m)
    return untiled._replace(
        ROWS=rows, BLOCK_M=block_m, BLOCK_K=block_k, M_TILES=m_tiles, K_TILES=k_tiles(rows)
    )


def gemm_problem(gemm: Gemm, out_length: int, itemsize: int) -> dict[str, object]:
    """For `configured`. All launches share it, so that a winner meets only the tile that it won with."""
    return {
        "transposed": gemm.TRANSPOSED,
        "channels": (gemm.GROUPS, gemm.TARGETS, gemm.SOURCES),
        "kernel": (gemm.KERNEL_ROWS, gemm.KERNEL_COLS),
        "stride": (gemm.ROW_STRIDE, gemm.COL_STRIDE),
        "dilation": (gemm.ROW_DILATION, gemm.COL_DILATION),
        "length": next_power_of_2(out_length),
        "itemsize": itemsize,
    }


def count_row_blocks(gemm: Gemm, rows: int) -> int:
    return ceil_div(rows, gemm.ROWS * gemm.ROW_DILATION) * gemm.ROW_DILATION


@triton.jit
def row_range(index: tl.tensor, GEMM: tl.constexpr) -> tl.tuple:
    """The first and the last target row of a row block."""
    first = index // GEMM.ROW_DILATION * (GEMM.ROWS * GEMM.ROW_DILATION) + index % GEMM.ROW_DILATION
    return first, first + (GEMM.ROWS - 1) * GEMM.ROW_DILATION


@triton.jit
def targets_of(m: tl.tensor, group: tl.tensor, first_row: tl.tensor, GEMM: tl.constexpr) -> tl.tuple:
    """The channels and rows at these m. The row is −1 where m only pads the tile."""
    rows = first_row + m // GEMM.TARGETS * GEMM.ROW_DILATION
    return group * GEMM.TARGETS + m % GEMM.TARGETS, tl.where(m < GEMM.ROWS * GEMM.TARGETS, rows, -1)


@triton.jit
def sources_of(k: tl.tensor, group: tl.tensor, first_row: tl.tensor, GEMM: tl.constexpr) -> tl.tuple:
    rows = first_row - GEMM.TOP + k // GEMM.SOURCES * GEMM.ROW_DILATION
    is_read = k < (GEMM.ROWS + GEMM.KERNEL_ROWS - 1) * GEMM.SOURCES
    return group * GEMM.SOURCES + k % GEMM.SOURCES, tl.where(is_read, rows, -1)


@triton.jit
def weight_index(
    m: tl.tensor, k: tl.tensor, tap: tl.tensor, group: tl.tensor, GEMM: tl.constexpr
) -> tl.tuple:
    """Where toeplitz[tap, m, k] lies in the contiguous weight, and whether it is a weight at all."""
    row = k // GEMM.SOURCES - m // GEMM.TARGETS
    is_weight = (m < GEMM.ROWS * GEMM.TARGETS) & (row >= 0) & (row < GEMM.KERNEL_ROWS)
    AREA: tl.constexpr = GEMM.KERNEL_ROWS * GEMM.KERNEL_COLS
    position = row * GEMM.KERNEL_COLS + tap
    if GEMM.TRANSPOSED:
        pair, position = k % GEMM.SOURCES * GEMM.TARGETS + m % GEMM.TARGETS, AREA - 1 - position
    else:
        pair = m % GEMM.TARGETS * GEMM.SOURCES + k % GEMM.SOURCES
    index = (group * (GEMM.TARGETS * GEMM.SOURCES) + pair) * AREA + position
    return index, is_weight & as_mask(tap < GEMM.KERNEL_COLS)


@triton.jit
def toeplitz_kernel(
    weight_ptr: tl.tensor, toeplitz_ptr: tl.tensor, GEMM: tl.constexpr, PDL: tl.constexpr
) -> None:
    group, tile, tap = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    local_m, local_k = tl.arange(0, GEMM.BLOCK_M)[:, None], tl.arange(0, GEMM.BLOCK_K)[None, :]
    m = tile // GEMM.K_TILES * GEMM.BLOCK_M + local_m
    k = tile % GEMM.K_TILES * GEMM.BLOCK_K + row_in_thread_order(local_k, GEMM.BLOCK_K)
    index, is_weight = weight_index(m, k, tap, group, GEMM)
    block = (group * tl.num_programs(1) + tile) * tl.num_programs(2) + tap
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    values = tl.load(weight_ptr + index, mask=is_weight, other=0.0)
    tl.store(toeplitz_ptr + (block.to(tl.int64) * GEMM.BLOCK_M + local_m) * GEMM.BLOCK_K + local_k, values)


@triton.jit
def toeplitz_at(
    toeplitz_ptr: tl.tensor,
    group: tl.tensor,
    m_tile: tl.tensor,
    step: tl.tensor,
    tap: tl.tensor,
    GEMM: tl.constexpr,
) -> tl.tensor:
    """A tap's tile [BLOCK_M, BLOCK_K in thread order]. `step` is k tile · PASSES + pass."""
    block = (group * GEMM.M_TILES + m_tile) * (GEMM.K_TILES * GEMM.PASSES) + step
    return toeplitz_ptr + (block.to(tl.int64) * GEMM.TAPS + tap) * (GEMM.BLOCK_M * GEMM.BLOCK_K)


@triton.jit
def load_toeplitz(tile_ptr: tl.tensor, GEMM: tl.constexpr) -> tl.tensor:
    """[BLOCK_M, BLOCK_K], with k back in natural order."""
    tile = tl.load(tile_ptr + tl.arange(0, GEMM.BLOCK_M * GEMM.BLOCK_K))
    tile = tl.permute(tl.reshape(tile, [GEMM.BLOCK_M, 4, GEMM.BLOCK_K // 8, 2]), 0, 2, 1, 3)
    return tl.reshape(tile, [GEMM.BLOCK_M, GEMM.BLOCK_K])


def prepare_toeplitz(gemm: Gemm, device: torch.device) -> tuple[Launch, int]:
    """It writes every group's Toeplitz matrices in the order that `toeplitz_at` reads. Also their size."""
    groups, tiles, taps = gemm.GROUPS, gemm.M_TILES * gemm.K_TILES, gemm.PASSES * gemm.TAPS
    launch = Launch(
        toeplitz_kernel,
        (groups, tiles, taps),
        GEMM=as_constants(gemm),
        **compiler_options(),
        **pdl_options(device),
    )
    return launch, groups * tiles * taps * gemm.BLOCK_M * gemm.BLOCK_K
