"""Each head's convolution over (query, key), its transpose, and its weight's gradient, on the tensor cores.

A CTA is one warp. It owns 256 columns of one plane, and goes down their rows, loading each once. It cuts a
row into chunks, and widens each to a window by a halo on either side. One row of the weight then acts on all
chunks in one MMA with a Toeplitz matrix: [chunk, window] · [window, chunks]. Each row of the weight adds to a
different row of the result, so those sums stay in registers, in a queue that shifts at every step.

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
from kcli.kernels.mta.layer.bands import BAND_ARGUMENTS, Band, plane_start, row_end, row_start
from kcli.kernels.mta.layer.config import ConvConfig, conv_config, conv_grad_config
from kcli.kernels.mta.layer.precision import dot_parts, split
from kcli.kernels.runtime.compat import zero_unless
from kcli.kernels.runtime.config import configured
from kcli.kernels.runtime.integers import ceil_div, next_power_of_2
from kcli.kernels.runtime.launch import Launch, cache_by_layout, compiler_options, pdl_options

_CHUNK = tl.constexpr(16)  # columns in a chunk, and chunks in a CTA


@triton.jit
def _cta_rows(first: tl.tensor, end: tl.tensor, BLOCK_ROWS: tl.constexpr) -> tl.tuple:
    """The CTA's rows [top, bottom), without those in which its columns are all above the diagonal."""
    bottom = end - (tl.num_programs(2) - 1 - tl.program_id(2)) * BLOCK_ROWS
    return tl.maximum(bottom - BLOCK_ROWS, tl.maximum(first, tl.program_id(1) * _CHUNK * _CHUNK)), bottom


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
def _in_row(row: tl.tensor, cols: tl.tensor, first: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Whether the columns are stored, and the row is among first … end − 1."""
    limit = zero_unless((row >= first) & (row < end), row_end(row))
    return cols.to(tl.uint32) < limit.to(tl.uint32)


@triton.jit
def _load_row(
    plane_ptr: tl.tensor, row: tl.tensor, cols: tl.tensor, origin: tl.tensor, first: tl.tensor, end: tl.tensor
) -> tl.tensor:
    return tl.load(plane_ptr + row_start(row, origin) + cols, mask=_in_row(row, cols, first, end), other=0.0)


@triton.jit
def _in_registers(tile: tl.tensor) -> tl.tensor:
    """I · tile. An MMA's result stays in registers, while a loaded tile is reread from shared memory."""
    identity = tl.arange(0, _CHUNK)[:, None] == tl.arange(0, _CHUNK)[None, :]
    return dot(identity.to(tile.dtype), tile, None).to(tile.dtype)


@triton.jit(do_not_specialize=["source_first", *BAND_ARGUMENTS])
def convolve_band_kernel(
    source_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    target_ptr: tl.tensor,
    source_first: tl.tensor,
    origin: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    HEADS: tl.constexpr,
    KERNEL_ROWS: tl.constexpr,
    KERNEL_COLS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    UNROLL: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    AREA: tl.constexpr = KERNEL_ROWS * KERNEL_COLS
    LATER: tl.constexpr = KERNEL_ROWS - 1 if TRANSPOSED else 0  # the rows after its own that a row reads
    top, bottom = _cta_rows(first, end, BLOCK_ROWS)
    source_ptr += plane_start(tl.program_id(0), origin, end)
    target_ptr += plane_start(tl.program_id(0), origin, end)
    weight_ptr += tl.program_id(0) % HEADS * AREA

    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    if top >= bottom:
        return
    taps = tl.arange(0, WINDOW)[None, :] - tl.arange(0, _CHUNK)[:, None]
    taps += KERNEL_COLS // 2 - (WINDOW - _CHUNK) // 2
    zeros = tl.zeros([_CHUNK, _CHUNK], tl.float32)
    matrices: tl.tuple = ()
    sums: tl.tuple = ()
    for kernel_row in tl.static_range(KERNEL_ROWS):
        index = kernel_row * KERNEL_COLS + taps
        pointers = weight_ptr + (AREA - 1 - index if TRANSPOSED else index)
        matrix = tl.load(pointers, mask=(taps >= 0) & (taps < KERNEL_COLS), other=0.0)
        matrices, sums = matrices + (_in_registers(matrix),), sums + (zeros,)

    cols, window_cols = _cta_cols(_CHUNK), _cta_cols(WINDOW)
    for first_row in range(top - (KERNEL_ROWS - 1), bottom, UNROLL):
        for step in tl.static_range(UNROLL):
            row = first_row + step
            windows = tl.trans(_load_row(source_ptr, row + LATER, window_cols, origin, source_first, end))
            sums = _add_products(matrices, split(windows, weight_ptr.dtype.element_ty), (zeros,) + sums[:-1])
            result = tl.where(cols <= row, tl.trans(sums[KERNEL_ROWS - 1]), 0.0)
            tl.store(target_ptr + row_start(row, origin) + cols, result, mask=_in_row(row, cols, top, bottom))


@triton.jit
def _add_products(factors: tl.tuple, window_parts: tl.tuple, sums: tl.tuple) -> tl.tuple:
    added: tl.tuple = ()
    for kernel_row in tl.static_range(len(factors)):
        added = added + (dot_parts(factors[kernel_row], window_parts, sums[kernel_row]),)
    return added


@triton.jit(do_not_specialize=BAND_ARGUMENTS)
def conv_weight_grad_kernel(
    source_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    origin: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    HEADS: tl.constexpr,
    KERNEL_ROWS: tl.constexpr,
    KERNEL_COLS: tl.constexpr,
    OF_SCORES: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    UNROLL: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    top, bottom = _cta_rows(first, end, BLOCK_ROWS)
    source_ptr += plane_start(tl.program_id(0), origin, end)
    grad_ptr += plane_start(tl.program_id(0), origin, end)

    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    if top >= bottom:
        return
    grads: tl.tuple = ()  # of the rows that read the source's current one, the latest first
    sums: tl.tuple = ()
    for _ in tl.static_range(KERNEL_ROWS):
        grads = grads + (tl.zeros([_CHUNK, _CHUNK], grad_ptr.dtype.element_ty),)
        sums = sums + (tl.zeros([_CHUNK, WINDOW], tl.float32),)
    cols, window_cols = _cta_cols(_CHUNK), _cta_cols(WINDOW)
    if OF_SCORES:
        source_rows = top - (KERNEL_ROWS - 1) + tl.arange(0, 128)  # at least BLOCK_ROWS + KERNEL_ROWS
        is_stored = (source_rows >= origin) & (source_rows < bottom)
        centres = tl.load(source_ptr + row_start(source_rows, origin) + source_rows // 2, is_stored, 0.0)
    for first_row in range(top, bottom + KERNEL_ROWS - 1, UNROLL):
        for step in tl.static_range(UNROLL):
            row = first_row + step
            windows = _load_row(source_ptr, row - (KERNEL_ROWS - 1), window_cols, origin, origin, end)
            if OF_SCORES:
                windows -= tl.sum(tl.where(source_rows == row - (KERNEL_ROWS - 1), centres, 0.0))
            grad = _load_row(grad_ptr, row, cols, origin, top, bottom)
            grads = (_in_registers(tl.trans(grad)),) + grads[:-1]
            parts = split(windows, grad.dtype)  # the largest part alone is as precise as the gradient
            sums = _add_products(grads, (parts[len(parts) - 1],), sums)

    taps = tl.arange(0, WINDOW)
    diagonals = tl.arange(0, _CHUNK)[:, None] + taps[None, :] + (WINDOW - _CHUNK) // 2 - KERNEL_COLS // 2
    tile = tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
    partials_ptr += (tile.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)) * (KERNEL_ROWS * KERNEL_COLS)
    for kernel_row in tl.static_range(KERNEL_ROWS):
        partial = tl.sum(tl.gather(sums[kernel_row], diagonals % WINDOW, axis=1), axis=0)
        pointers = partials_ptr + kernel_row * KERNEL_COLS + taps
        tl.store(pointers, tl.load(pointers, mask=taps < KERNEL_COLS) + partial, mask=taps < KERNEL_COLS)


def convolve(source: Tensor, weight: Tensor, target: Tensor, band: Band) -> None:
    """Fills the band's rows. The source also holds the earlier rows that they read."""
    _prepare((weight,), _Options(band, fp32_source=source.dtype != weight.dtype))(source, weight, target)


def convolve_backward(
    source: Tensor,
    grad: Tensor,
    weight: Tensor,
    source_grad: Tensor,
    partials: Tensor | None,
    band: Band,
    *,
    of_scores: bool,
) -> None:
    """Fills `source_grad` in every row that the band read, and adds to `partials`, from `conv_partials`."""
    if partials is not None:
        _prepare_weight_grad((weight,), (band, of_scores))(source, grad, partials)
    _prepare((weight,), _Options(band, transposed=True))(grad, weight, source_grad)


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
    return band.planes, ceil_div(band.end, _CHUNK.value**2), ceil_div(band.rows, config.block_rows)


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
        BLOCK_ROWS=config.block_rows,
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
