"""Each head's convolution over (query, key), its transpose, and its weight's gradient, on the tensor cores.

A program is one warp. It owns 256 columns of one plane, and walks down their rows, loading each once. It cuts
a row into chunks, and widens each to a window with a margin either side. One row of the weight then acts on
all of them in one product with a banded matrix: [chunk, window] · [window, chunks]. Each row of the weight
adds to another row of the result, so those sums wait in registers, and move on by one at every step.

The weight's gradient is that of the banded matrices, summed along their diagonals. Before the softmax, each
row of the gradient sums to 0, so any number may be subtracted from a row of scores. Subtracting one of them
keeps what they share from magnifying the rounding of 16-bit factors.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.dependent_launch import early_launch, let_next_start, wait_for_previous
from kcli.kernels.common.numerics import dot
from kcli.kernels.mta.layer.bands import BAND_ARGUMENTS, Band, plane_start, row_end, row_start, zero_unless
from kcli.kernels.mta.layer.precision import dot_parts, split
from kcli.kernels.runtime.device import INTERPRETING, ceil_div, next_power_of_2
from kcli.kernels.runtime.launch import Launch, remember

_CHUNK = tl.constexpr(16)  # columns in a chunk, and chunks in a program
# With the five rows before them that a 6-row weight reads, these make whole turns of the unrolled loops.
_BLOCK_ROWS = tl.constexpr(61)


@triton.jit
def _own_rows(first: tl.tensor, end: tl.tensor) -> tl.tuple:
    """The program's first row and the one after its last, less those above the diagonal."""
    bottom = end - (tl.num_programs(2) - 1 - tl.program_id(2)) * _BLOCK_ROWS
    return tl.maximum(bottom - _BLOCK_ROWS, tl.maximum(first, tl.program_id(1) * _CHUNK * _CHUNK)), bottom


@triton.jit
def _own_cols(WIDTH: tl.constexpr) -> tl.tensor:
    """[chunks, WIDTH], centred on each chunk."""
    chunks = tl.program_id(1) * _CHUNK + tl.arange(0, _CHUNK)[:, None]
    cols = chunks * _CHUNK + tl.arange(0, WIDTH)[None, :] - (WIDTH - _CHUNK) // 2
    if WIDTH > _CHUNK:
        # Eight 16-bit values at once would bypass the L1 cache, which serves the windows' overlap.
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
    """Equal values. A product's result stays in registers; a loaded tile is reread from shared memory."""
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
    UNROLL: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    AREA: tl.constexpr = KERNEL_ROWS * KERNEL_COLS
    LATER: tl.constexpr = KERNEL_ROWS - 1 if TRANSPOSED else 0  # the rows after its own that a row reads
    top, bottom = _own_rows(first, end)
    source_ptr += plane_start(tl.program_id(0), origin, end)
    target_ptr += plane_start(tl.program_id(0), origin, end)
    weight_ptr += tl.program_id(0) % HEADS * AREA

    wait_for_previous(EARLY)
    let_next_start(EARLY)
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

    cols, window_cols = _own_cols(_CHUNK), _own_cols(WINDOW)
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
    terms_ptr: tl.tensor,
    origin: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    HEADS: tl.constexpr,
    KERNEL_ROWS: tl.constexpr,
    KERNEL_COLS: tl.constexpr,
    OF_SCORES: tl.constexpr,
    WINDOW: tl.constexpr,
    UNROLL: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    top, bottom = _own_rows(first, end)
    source_ptr += plane_start(tl.program_id(0), origin, end)
    grad_ptr += plane_start(tl.program_id(0), origin, end)

    wait_for_previous(EARLY)
    let_next_start(EARLY)
    if top >= bottom:
        return
    grads: tl.tuple = ()  # of the rows that read the source's current one, the latest first
    sums: tl.tuple = ()
    for _ in tl.static_range(KERNEL_ROWS):
        grads = grads + (tl.zeros([_CHUNK, _CHUNK], grad_ptr.dtype.element_ty),)
        sums = sums + (tl.zeros([_CHUNK, WINDOW], tl.float32),)
    cols, window_cols = _own_cols(_CHUNK), _own_cols(WINDOW)
    if OF_SCORES:
        source_rows = top - (KERNEL_ROWS - 1) + tl.arange(0, 128)  # more than _BLOCK_ROWS + KERNEL_ROWS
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
            parts = split(windows, grad.dtype)  # the largest is as precise as the gradient
            sums = _add_products(grads, (parts[len(parts) - 1],), sums)

    taps = tl.arange(0, WINDOW)
    diagonals = tl.arange(0, _CHUNK)[:, None] + taps[None, :] + (WINDOW - _CHUNK) // 2 - KERNEL_COLS // 2
    tile = tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
    terms_ptr += (tile.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)) * (KERNEL_ROWS * KERNEL_COLS)
    for kernel_row in tl.static_range(KERNEL_ROWS):
        term = tl.sum(tl.gather(sums[kernel_row], diagonals % WINDOW, axis=1), axis=0)
        pointers = terms_ptr + kernel_row * KERNEL_COLS + taps
        tl.store(pointers, tl.load(pointers, mask=taps < KERNEL_COLS) + term, mask=taps < KERNEL_COLS)


def convolve(source: Tensor, weight: Tensor, target: Tensor, band: Band) -> None:
    """Fills the band's rows. The source holds the earlier ones that they read, too."""
    is_split = source.dtype != weight.dtype
    _prepare(band, weight.shape, False, is_split, weight.dtype, weight.device)(source, weight, target)


def convolve_backward(
    source: Tensor,
    grad: Tensor,
    weight: Tensor,
    source_grad: Tensor,
    terms: Tensor | None,
    band: Band,
    *,
    of_scores: bool,
) -> None:
    """Fills `source_grad` in every row that the band read, and adds to `terms`, from `conv_terms`."""
    if terms is not None:
        _prepare_weight_grad(band, weight.shape, of_scores, weight.itemsize, weight.device)(
            source, grad, terms
        )
    _prepare(band, weight.shape, True, False, weight.dtype, weight.device)(grad, weight, source_grad)


def conv_terms(weight: Tensor, largest: Band) -> Tensor:
    """Zeros for each program to add its share of the gradient to. Without atomics, reruns give equal bits."""
    _, col_tiles, row_tiles = _grid(largest)
    return weight.new_zeros((largest.sequences * col_tiles * row_tiles, *weight.shape), dtype=torch.float32)


def _grid(band: Band) -> tuple[int, int, int]:
    return band.planes, ceil_div(band.end, _CHUNK.value**2), ceil_div(band.rows, _BLOCK_ROWS.value)


def _constants(weight_shape: torch.Size, itemsize: int, unroll: int) -> dict[str, int]:
    _, _, rows, cols = weight_shape
    window = next_power_of_2(_CHUNK.value + cols - 1)
    # What outgrows the registers gains nothing from unrolling, and is slow to compile.
    fits = itemsize == 2 and rows * window <= 256 and not INTERPRETING
    return {
        "KERNEL_ROWS": rows, "KERNEL_COLS": cols, "WINDOW": window, "UNROLL": unroll if fits else 1,
        "num_warps": 1, "num_stages": 3,
    }  # fmt: skip


@remember
def _prepare(
    band: Band,
    weight_shape: torch.Size,
    transposed: bool,
    is_split: bool,
    dtype: torch.dtype,
    device: torch.device,
) -> Launch:
    target = band.with_earlier(weight_shape[2] - 1) if transposed else band
    # Three bf16 parts need a few registers over 168, which is the most that lets 12 programs share an SM.
    capped = is_split and dtype == torch.bfloat16 and weight_shape[2] <= 6 and weight_shape[3] <= 17
    constants = _constants(weight_shape, dtype.itemsize, unroll=2 if capped else 3)
    return Launch(
        convolve_band_kernel, _grid(target), source_first=band.first if transposed else band.origin,
        **target.arguments, **constants, TRANSPOSED=transposed, maxnreg=168 if capped else None,
        **early_launch(device),
    )  # fmt: skip


@remember
def _prepare_weight_grad(
    band: Band, weight_shape: torch.Size, of_scores: bool, itemsize: int, device: torch.device
) -> Launch:
    # Triton prefetches nothing in a loop that hands a value on untouched, so each turn renews all of `grads`.
    constants = _constants(weight_shape, itemsize, unroll=weight_shape[2])
    return Launch(
        conv_weight_grad_kernel, _grid(band), **band.arguments, **constants, OF_SCORES=of_scores,
        **early_launch(device),
    )  # fmt: skip
