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


class Tile(NamedTuple):
    """A CTA's rows top … bottom − 1 of a strip."""

    plane: tl.tensor
    strip: tl.tensor
    top: tl.tensor
    bottom: tl.tensor


@triton.jit
def cta_tile(planes: tl.tensor, first: tl.tensor, end: tl.tensor, block_rows: tl.tensor) -> Tile:
    """The grid has no tile above the diagonal, so that a wave can be filled exactly."""
    strip, bottom = (tl.num_programs(0) - 1 - tl.program_id(0)) // planes, end
    while strip * COLS >= bottom:
        strip, bottom = strip - tl.cdiv(bottom, COLS), bottom - block_rows
    top = tl.maximum(bottom - block_rows, tl.maximum(first, strip * COLS))
    return Tile(tl.program_id(0) % planes, strip, top, bottom)


@triton.jit
def skip_if_unstored(
    documents_ptr: tl.tensor, sequence: tl.tensor, tile: Tile, row: tl.tensor, length: tl.tensor
) -> tl.tensor:
    """`row`, or the tile's bottom if its columns lie before that row's document, and so all later ones."""
    first_stored = document_at(documents_ptr, sequence, row, length).first_stored
    return tl.where(first_stored >= (tile.strip + 1) * COLS, tile.bottom, row)


@triton.jit
def strip_cols(strip: tl.tensor, WIDTH: tl.constexpr, CHUNKS: tl.constexpr = CHUNK) -> tl.tensor:
    """[CHUNKS, WIDTH], centred on each chunk."""
    chunks = strip * CHUNKS + tl.arange(0, CHUNKS)[:, None]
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
def toeplitz_matrix(
    weight_ptr: tl.tensor,
    kernel_row: tl.constexpr,
    KERNEL_ROWS: tl.constexpr,
    KERNEL_COLS: tl.constexpr,
    WINDOW: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """[chunk, window], for one row of a head's weight."""
    taps = tl.arange(0, WINDOW)[None, :] - tl.arange(0, CHUNK)[:, None]
    taps += KERNEL_COLS // 2 - (WINDOW - CHUNK) // 2
    index = kernel_row * KERNEL_COLS + taps
    pointers = weight_ptr + (KERNEL_ROWS * KERNEL_COLS - 1 - index if TRANSPOSED else index)
    return tl.load(pointers, mask=(taps >= 0) & (taps < KERNEL_COLS), other=0.0)


@triton.jit
def repeated(tile: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    tiles: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        tiles = tiles + (tile,)
    return tiles


def window_of(weight: Tensor) -> int:
    return next_power_of_2(CHUNK.value + weight.shape[3] - 1)


def count_tiles(band: Band, block_rows: int) -> int:
    """In one plane."""
    return sum(ceil_div(bottom, COLS.value) for bottom in range(band.end, band.first, -block_rows))


def choose_block_rows(band: Band, weight: Tensor, config: ConvConfig, has_documents: bool) -> int:
    """The quickest height, given that a wave that is half empty takes as long as a full one."""
    wave = config.ctas_per_sm * sm_count(weight.device)

    def time(rows: int) -> int:
        waves = ceil_div(count_tiles(band, rows) * band.planes, wave)
        return waves * (min(rows, band.rows) + weight.shape[2] + _START_COST)

    return _HEIGHT_WITH_DOCUMENTS if has_documents else min(_HEIGHTS, key=time)


def strip_launch(
    kernel: triton.JITFunction, weight: Tensor, band: Band, config: ConvConfig, block_rows: int, **more: int
) -> Launch:
    return Launch(
        kernel,
        (count_tiles(band, block_rows) * band.planes,),
        **band.arguments,
        **more,
        planes=band.planes,
        block_rows=block_rows,
        KERNEL_ROWS=weight.shape[2],
        KERNEL_COLS=weight.shape[3],
        WINDOW=window_of(weight),
        UNROLL=config.unroll,
        num_warps=1,
        **compiler_options(config),
        **pdl_options(weight.device),
    )
