"""Each head's convolution over (query, key), its transpose, and its weight's gradient, on the tensor cores.

A CTA is one warp. It owns 256 columns of one plane, and goes down their rows, loading each once. It cuts a
row into chunks, and widens each to a window by a halo on either side. One row of the weight then acts on all
chunks in one MMA with a Toeplitz matrix: [chunk, window] · [window, chunks]. Each row of the weight adds to a
different row of the result, so those sums stay in registers, in a queue that shifts at every step.
The queue starts anew at each document, so that no row reads another's.

The weight's gradient is that of the Toeplitz matrices, summed along their diagonals. Before the softmax, each
row of the gradient sums to 0, so any constant may be subtracted from a row of scores. Subtracting one of its
scores keeps a large common offset from magnifying the rounding of the 16-bit operands.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.dependent_launch import pdl_launch_dependents, pdl_wait
from kcli.kernels.common.numerics import dot
from kcli.kernels.mta.layer.bands import BAND_ARGUMENTS, Band, is_stored, plane_start, row_start
from kcli.kernels.mta.layer.config import ConvConfig, conv_config, conv_grad_config
from kcli.kernels.mta.layer.documents import document_at, is_visible
from kcli.kernels.mta.layer.precision import dot_parts, narrowed, split
from kcli.kernels.runtime.config import configured
from kcli.kernels.runtime.integers import ceil_div, next_power_of_2
from kcli.kernels.runtime.launch import Launch, cache_by_layout, compiler_options, pdl_options

_CHUNK = tl.constexpr(16)  # columns in a chunk, and chunks in a CTA
_COLS = tl.constexpr(_CHUNK.value**2)


class _Rows(NamedTuple):
    """Rows first … end − 1, all of one document."""

    first: tl.tensor
    end: tl.tensor
    first_stored: tl.tensor  # column


@triton.jit
def _cta_rows(
    documents_ptr: tl.tensor,
    sequence: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    length: tl.tensor,
    block_rows: tl.tensor,
) -> tl.tuple:
    """The CTA's rows [top, bottom), without those in which its columns are all above the diagonal."""
    bottom = end - (tl.num_programs(2) - 1 - tl.program_id(2)) * block_rows
    top = tl.maximum(bottom - block_rows, tl.maximum(first, tl.program_id(1) * _COLS))
    return _skip_if_unstored(documents_ptr, sequence, top, bottom, length), bottom


@triton.jit
def _skip_if_unstored(
    documents_ptr: tl.tensor, sequence: tl.tensor, top: tl.tensor, bottom: tl.tensor, length: tl.tensor
) -> tl.tensor:
    """`top`, or `bottom` if the CTA's columns lie before that row's document, and so all later ones."""
    first_stored = document_at(documents_ptr, sequence, top, length).first_stored
    return tl.where(first_stored >= (tl.program_id(1) + 1) * _COLS, bottom, top)


@triton.jit
def _cta_cols(WIDTH: tl.constexpr) -> tl.tensor:
    """[chunks, WIDTH], centred on each chunk."""
    chunks = tl.program_id(1) * _CHUNK + tl.arange(0, _CHUNK)[:, None]
    cols = chunks * _CHUNK + tl.arange(0, WIDTH)[None, :] - (WIDTH - _CHUNK) // 2
    if WIDTH > _CHUNK:
        # A 16-byte cp.async would bypass L1, which serves the windows' overlap.
        cols = tl.max_contiguous(cols, [1, 4])
    return cols


@triton.jit
def _in_rows(rows: _Rows, row: tl.tensor, cols: tl.tensor) -> tl.tensor:
    return is_stored(cols, rows.first_stored, row, (row >= rows.first) & (row < rows.end))


@triton.jit
def _load_row(
    plane_ptr: tl.tensor, rows: _Rows, row: tl.tensor, cols: tl.tensor, origin: tl.tensor
) -> tl.tensor:
    """Zeros, unless it is among `rows`."""
    return tl.load(plane_ptr + row_start(row, origin) + cols, mask=_in_rows(rows, row, cols), other=0.0)


@triton.jit
def _in_registers(tile: tl.tensor) -> tl.tensor:
    """I · tile. An MMA's result stays in registers, while a loaded tile is reread from shared memory."""
    identity = tl.arange(0, _CHUNK)[:, None] == tl.arange(0, _CHUNK)[None, :]
    return dot(identity.to(tile.dtype), tile, None).to(tile.dtype)


@triton.jit(do_not_specialize=["source_first", "block_rows", *BAND_ARGUMENTS])
def convolve_band_kernel(
    source_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    target_ptr: tl.tensor,
    documents_ptr: tl.tensor,  # or None
    source_first: tl.tensor,
    origin: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    length: tl.tensor,
    block_rows: tl.tensor,
    HEADS: tl.constexpr,
    KERNEL_ROWS: tl.constexpr,
    KERNEL_COLS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    WINDOW: tl.constexpr,
    UNROLL: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    AREA: tl.constexpr = KERNEL_ROWS * KERNEL_COLS
    LATER: tl.constexpr = KERNEL_ROWS - 1 if TRANSPOSED else 0  # the rows after its own that a row reads
    sequence = tl.program_id(0) // HEADS
    source_ptr += plane_start(tl.program_id(0), origin, end)
    target_ptr += plane_start(tl.program_id(0), origin, end)
    weight_ptr += tl.program_id(0) % HEADS * AREA

    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    top, bottom = _cta_rows(documents_ptr, sequence, first, end, length, block_rows)
    if top >= bottom:
        return
    taps = tl.arange(0, WINDOW)[None, :] - tl.arange(0, _CHUNK)[:, None]
    taps += KERNEL_COLS // 2 - (WINDOW - _CHUNK) // 2
    matrices: tl.tuple = ()
    for kernel_row in tl.static_range(KERNEL_ROWS):
        index = kernel_row * KERNEL_COLS + taps
        pointers = weight_ptr + (AREA - 1 - index if TRANSPOSED else index)
        matrix = tl.load(pointers, mask=(taps >= 0) & (taps < KERNEL_COLS), other=0.0)
        matrices = matrices + (_in_registers(matrix),)

    cols, window_cols = _cta_cols(_CHUNK), _cta_cols(WINDOW)
    zeros = tl.zeros([_CHUNK, _CHUNK], tl.float32)
    while top < bottom:
        first_key, first_stored, document_end = document_at(documents_ptr, sequence, top, length)
        sources = _Rows(tl.maximum(source_first, first_key), tl.minimum(end, document_end), first_stored)
        targets = _Rows(top, tl.minimum(bottom, document_end), first_stored)
        sums = _repeated(zeros, KERNEL_ROWS)
        for first_row in range(top - (KERNEL_ROWS - 1), targets.end, UNROLL):
            for step in tl.static_range(UNROLL):
                row = first_row + step
                windows = tl.trans(_load_row(source_ptr, sources, row + LATER, window_cols, origin))
                parts = split(windows, weight_ptr.dtype.element_ty)
                sums = _add_products(matrices, parts, (zeros,) + sums[:-1])
                result = tl.where(is_visible(cols, first_key, row), tl.trans(sums[KERNEL_ROWS - 1]), 0.0)
                tl.store(target_ptr + row_start(row, origin) + cols, result, _in_rows(targets, row, cols))
        if documents_ptr is None:
            top = bottom
        else:
            top = _skip_if_unstored(documents_ptr, sequence, targets.end, bottom, length)


@triton.jit
def _repeated(tile: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    tiles: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        tiles = tiles + (tile,)
    return tiles


@triton.jit
def _add_products(factors: tl.tuple, window_parts: tl.tuple, sums: tl.tuple) -> tl.tuple:
    added: tl.tuple = ()
    for kernel_row in tl.static_range(len(factors)):
        added = added + (dot_parts(factors[kernel_row], window_parts, sums[kernel_row]),)
    return added


@triton.jit(do_not_specialize=["block_rows", *BAND_ARGUMENTS])
def conv_weight_grad_kernel(
    source_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    documents_ptr: tl.tensor,  # or None
    origin: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    length: tl.tensor,
    block_rows: tl.tensor,
    HEADS: tl.constexpr,
    KERNEL_ROWS: tl.constexpr,
    KERNEL_COLS: tl.constexpr,
    OF_SCORES: tl.constexpr,
    WINDOW: tl.constexpr,
    UNROLL: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    sequence = tl.program_id(0) // HEADS
    source_ptr += plane_start(tl.program_id(0), origin, end)
    grad_ptr += plane_start(tl.program_id(0), origin, end)

    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    top, bottom = _cta_rows(documents_ptr, sequence, first, end, length, block_rows)
    if top >= bottom:
        return
    sums = _repeated(tl.zeros([_CHUNK, WINDOW], tl.float32), KERNEL_ROWS)
    cols, window_cols = _cta_cols(_CHUNK), _cta_cols(WINDOW)
    while top < bottom:
        first_key, first_stored, document_end = document_at(documents_ptr, sequence, top, length)
        targets = _Rows(top, tl.minimum(bottom, document_end), first_stored)
        sources = _Rows(tl.maximum(origin, first_key), targets.end, first_stored)
        if OF_SCORES:
            source_rows = top - (KERNEL_ROWS - 1) + tl.arange(0, 128)  # at least block_rows + KERNEL_ROWS
            centre_ptrs = source_ptr + row_start(source_rows, origin) + (first_key + source_rows) // 2
            centres = tl.load(centre_ptrs, (source_rows >= sources.first) & (source_rows < sources.end), 0.0)
        # Of the rows that read the source's current one, the latest first.
        grads = _repeated(tl.zeros([_CHUNK, _CHUNK], grad_ptr.dtype.element_ty), KERNEL_ROWS)
        for first_row in range(top, targets.end + KERNEL_ROWS - 1, UNROLL):
            for step in tl.static_range(UNROLL):
                row = first_row + step
                windows = _load_row(source_ptr, sources, row - (KERNEL_ROWS - 1), window_cols, origin)
                if OF_SCORES:
                    windows -= tl.sum(tl.where(source_rows == row - (KERNEL_ROWS - 1), centres, 0.0))
                grad = _load_row(grad_ptr, targets, row, cols, origin)
                grads = (_in_registers(tl.trans(grad)),) + grads[:-1]
                sums = _add_products(grads, (narrowed(windows, grad.dtype),), sums)
        if documents_ptr is None:
            top = bottom
        else:
            top = _skip_if_unstored(documents_ptr, sequence, targets.end, bottom, length)

    taps = tl.arange(0, WINDOW)
    diagonals = tl.arange(0, _CHUNK)[:, None] + taps[None, :] + (WINDOW - _CHUNK) // 2 - KERNEL_COLS // 2
    tile = tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
    partials_ptr += (tile.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)) * (KERNEL_ROWS * KERNEL_COLS)
    for kernel_row in tl.static_range(KERNEL_ROWS):
        partial = tl.sum(tl.gather(sums[kernel_row], diagonals % WINDOW, axis=1), axis=0)
        pointers = partials_ptr + kernel_row * KERNEL_COLS + taps
        tl.store(pointers, tl.load(pointers, mask=taps < KERNEL_COLS) + partial, mask=taps < KERNEL_COLS)


def convolve(source: Tensor, weight: Tensor, target: Tensor, documents: Tensor | None, band: Band) -> None:
    """Fills the band's rows. The source also holds the earlier rows that they read."""
    launch = _prepare((weight,), _Options(band, fp32_source=source.dtype != weight.dtype))
    launch(source, weight, target, documents)


def convolve_backward(
    source: Tensor,
    grad: Tensor,
    weight: Tensor,
    source_grad: Tensor,
    partials: Tensor | None,
    documents: Tensor | None,
    band: Band,
    *,
    of_scores: bool,
) -> None:
    """Fills `source_grad` in every row that the band read, and adds to `partials`, from `conv_partials`."""
    if partials is not None:
        _prepare_weight_grad((weight,), (band, of_scores))(source, grad, partials, documents)
    _prepare((weight,), _Options(band, transposed=True))(grad, weight, source_grad, documents)


def conv_partials(weight: Tensor, largest: Band) -> Tensor:
    """A zeroed partial of the weight's gradient for each CTA. Without atomics, the sum is deterministic."""
    _, col_tiles, row_tiles = _grid(largest, _grad_config(weight))
    return weight.new_zeros((largest.sequences * col_tiles * row_tiles, *weight.shape), dtype=torch.float32)


class _Options(NamedTuple):
    band: Band
    transposed: bool = False
    fp32_source: bool = False  # beside a 16-bit weight


def _window(weight: Tensor) -> int:
    return next_power_of_2(_CHUNK.value + weight.shape[3] - 1)


def _grad_config(weight: Tensor) -> ConvConfig:
    """One for all bands, since they share the partials."""
    config = conv_grad_config(weight.shape[2], _window(weight), weight.itemsize)
    return configured(config, weight.device, weight=tuple(weight.shape), dtype=weight.dtype)


def _grid(band: Band, config: ConvConfig) -> tuple[int, int, int]:
    return band.planes, ceil_div(band.end, _COLS.value), ceil_div(band.rows, config.block_rows)


def _launch(
    kernel: triton.JITFunction, weight: Tensor, band: Band, config: ConvConfig, **more: int
) -> Launch:
    return Launch(
        kernel,
        _grid(band, config),
        **band.arguments,
        **more,
        KERNEL_ROWS=weight.shape[2],
        KERNEL_COLS=weight.shape[3],
        WINDOW=_window(weight),
        block_rows=config.block_rows,
        UNROLL=config.unroll,
        num_warps=1,
        **compiler_options(config),
        **pdl_options(weight.device),
    )


@cache_by_layout
def _prepare(tensors: tuple[Tensor], options: _Options) -> Launch:
    (weight,), (band, transposed, fp32_source) = tensors, options
    config = conv_config(weight.shape[2], _window(weight), weight.dtype, fp32_source)
    problem = band.problem(weight.itemsize) | {"kernel": tuple(weight.shape[2:]), "fp32_source": fp32_source}
    config = configured(config, weight.device, **problem)
    target = band.with_earlier(weight.shape[2] - 1) if transposed else band
    source_first = band.first if transposed else band.origin
    return _launch(
        convolve_band_kernel, weight, target, config, source_first=source_first, TRANSPOSED=transposed
    )


@cache_by_layout
def _prepare_weight_grad(tensors: tuple[Tensor], options: tuple[Band, bool]) -> Launch:
    (weight,), (band, of_scores) = tensors, options
    return _launch(conv_weight_grad_kernel, weight, band, _grad_config(weight), OF_SCORES=of_scores)
