"""How the convolutions divide a band: a CTA is one warp, and goes down a strip of 256 columns of one plane.

It loads each row once, cuts it into chunks, and widens each to a window by a halo on either side. One row of
the weight then acts on all chunks in one MMA with a Toeplitz matrix: [chunk, window] · [window, chunks].
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.numerics import dot
from kcli.kernels.mta.layer.bands import Band, is_stored, row_start
from kcli.kernels.mta.layer.config import ConvConfig
from kcli.kernels.mta.layer.documents import document_at
from kcli.kernels.runtime.device import sm_count
from kcli.kernels.runtime.integers import ceil_div, next_power_of_2
from kcli.kernels.runtime.launch import Launch, compiler_options, pdl_options

CHUNK = tl.constexpr(16)  # columns in a chunk, and chunks in a CTA
COLS = tl.constexpr(CHUNK.value**2)
_HEIGHTS = range(25, 113, 6)  # rows of a CTA
_HEIGHT_WITH_DOCUMENTS = 37  # the host cannot tell which CTAs have work, so they are short
_START_COST = 6  # of a CTA, in rows


class Rows(NamedTuple):
    """Rows first … end − 1, all of one document."""

    first: tl.tensor
    end: tl.tensor
    first_stored: tl.tensor  # column


@triton.jit
def cta_rows(
    documents_ptr: tl.tensor,
    sequence: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    length: tl.tensor,
    block_rows: tl.tensor,
) -> tl.tuple:
    """The CTA's rows [top, bottom), without those in which its columns are all above the diagonal."""
    bottom = end - (tl.num_programs(2) - 1 - tl.program_id(2)) * block_rows
    top = tl.maximum(bottom - block_rows, tl.maximum(first, tl.program_id(1) * COLS))
    return skip_if_unstored(documents_ptr, sequence, top, bottom, length), bottom


@triton.jit
def skip_if_unstored(
    documents_ptr: tl.tensor, sequence: tl.tensor, top: tl.tensor, bottom: tl.tensor, length: tl.tensor
) -> tl.tensor:
    """`top`, or `bottom` if the CTA's columns lie before that row's document, and so all later ones."""
    first_stored = document_at(documents_ptr, sequence, top, length).first_stored
    return tl.where(first_stored >= (tl.program_id(1) + 1) * COLS, bottom, top)


@triton.jit
def cta_cols(WIDTH: tl.constexpr, CHUNKS: tl.constexpr = CHUNK) -> tl.tensor:
    """[CHUNKS, WIDTH], centred on each chunk."""
    chunks = tl.program_id(1) * CHUNKS + tl.arange(0, CHUNKS)[:, None]
    cols = chunks * CHUNK + tl.arange(0, WIDTH)[None, :] - (WIDTH - CHUNK) // 2
    if WIDTH > CHUNK:
        # A 16-byte cp.async would bypass L1, which serves the windows' overlap.
        cols = tl.max_contiguous(cols, [1, 4])
    return cols


@triton.jit
def in_rows(rows: Rows, row: tl.tensor, cols: tl.tensor) -> tl.tensor:
    return is_stored(cols, rows.first_stored, row, (row >= rows.first) & (row < rows.end))


@triton.jit
def load_row(
    plane_ptr: tl.tensor, rows: Rows, row: tl.tensor, cols: tl.tensor, origin: tl.tensor
) -> tl.tensor:
    """Zeros, unless it is among `rows`."""
    return tl.load(plane_ptr + row_start(row, origin) + cols, mask=in_rows(rows, row, cols), other=0.0)


@triton.jit
def in_registers(tile: tl.tensor) -> tl.tensor:
    """I · tile. An MMA's result stays in registers, while a loaded tile is reread from shared memory."""
    identity = tl.arange(0, CHUNK)[:, None] == tl.arange(0, CHUNK)[None, :]
    return dot(identity.to(tile.dtype), tile, None).to(tile.dtype)


@triton.jit
def toeplitz_matrices(
    weight_ptr: tl.tensor,
    head: tl.tensor,
    KERNEL_ROWS: tl.constexpr,
    KERNEL_COLS: tl.constexpr,
    WINDOW: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tuple:
    """[chunk, window] for each row of the head's weight."""
    AREA: tl.constexpr = KERNEL_ROWS * KERNEL_COLS
    taps = tl.arange(0, WINDOW)[None, :] - tl.arange(0, CHUNK)[:, None]
    taps += KERNEL_COLS // 2 - (WINDOW - CHUNK) // 2
    matrices: tl.tuple = ()
    for kernel_row in tl.static_range(KERNEL_ROWS):
        index = kernel_row * KERNEL_COLS + taps
        pointers = weight_ptr + head * AREA + (AREA - 1 - index if TRANSPOSED else index)
        matrices = matrices + (tl.load(pointers, mask=(taps >= 0) & (taps < KERNEL_COLS), other=0.0),)
    return matrices


@triton.jit
def repeated(tile: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    tiles: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        tiles = tiles + (tile,)
    return tiles


def window_of(weight: Tensor) -> int:
    return next_power_of_2(CHUNK.value + weight.shape[3] - 1)


def count_row_blocks(band: Band, weight: Tensor, config: ConvConfig, has_documents: bool) -> int:
    """The quickest number, given that a wave that is half empty takes as long as a full one."""
    left = band.first // COLS.value  # strips that have every row
    heights = [band.end - max(band.first, col) for col in range(left * COLS.value, band.end, COLS.value)]
    wave = config.ctas_per_sm * sm_count(weight.device)

    def time(rows: int) -> int:
        ctas = left * ceil_div(band.rows, rows) + sum(ceil_div(height, rows) for height in heights)
        return ceil_div(ctas * band.planes, wave) * (min(rows, band.rows) + weight.shape[2] + _START_COST)

    return ceil_div(band.rows, _HEIGHT_WITH_DOCUMENTS if has_documents else min(_HEIGHTS, key=time))


def count_strips(band: Band) -> int:
    return ceil_div(band.end, COLS.value)


def strip_launch(
    kernel: triton.JITFunction, weight: Tensor, band: Band, config: ConvConfig, row_blocks: int, **more: int
) -> Launch:
    return Launch(
        kernel,
        (band.planes, count_strips(band), row_blocks),
        **band.arguments,
        **more,
        block_rows=ceil_div(band.rows, row_blocks),
        KERNEL_ROWS=weight.shape[2],
        KERNEL_COLS=weight.shape[3],
        WINDOW=window_of(weight),
        UNROLL=config.unroll,
        num_warps=1,
        **compiler_options(config),
        **pdl_options(weight.device),
    )
