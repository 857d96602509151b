"""Each head's convolution over (query, key), its transpose, and its weight's gradient, on the tensor cores.

A program is one warp. It owns some columns of one plane, and walks down their rows, loading each once. It cuts
the row into chunks of 16 columns, each with a margin either side. One row of the weight then acts on all
chunks in one product, [chunks, window] · [window, 16], with a banded matrix. Every row of the weight adds to
another row of the result, so those sums wait in registers and move up by one at each step.

The weight's gradient is that of the banded matrices, summed along their diagonals.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.launch import ceil_div, next_power_of_2
from kcli.kernels.common.numerics import dot
from kcli.kernels.common.overlap import early_launch, let_next_start, wait_for_previous
from kcli.kernels.common.prepared import Launch, remember
from kcli.kernels.mta_layer.bands import BAND_ARGUMENTS, Band, plane_start, row_end, row_start

_CHUNK = tl.constexpr(16)


@triton.jit
def _own_tile(first: tl.tensor, end: tl.tensor, BLOCK_ROWS: tl.constexpr, CHUNKS: tl.constexpr) -> tl.tuple:
    """The program's first row and the one after its last, less those above the diagonal; and its chunks."""
    first_col, top = tl.program_id(1) * (CHUNKS * _CHUNK), first + tl.program_id(2) * BLOCK_ROWS
    chunks = first_col + tl.arange(0, CHUNKS)[:, None] * _CHUNK
    return tl.maximum(top, first_col), tl.minimum(top + BLOCK_ROWS, end), chunks


@triton.jit
def _load_row(
    plane_ptr: tl.tensor,
    row: tl.tensor,
    chunks: tl.tensor,
    origin: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    WINDOW: tl.constexpr,
) -> tl.tensor:
    """[chunks, WINDOW], with zeros outside the matrix and outside rows first … end − 1."""
    cols = chunks + tl.arange(0, WINDOW)[None, :] - (WINDOW - _CHUNK) // 2
    limit = tl.where((row >= first) & (row < end), row_end(row), 0)
    return tl.load(plane_ptr + row_start(row, origin) + cols, mask=(cols >= 0) & (cols < limit), other=0.0)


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
    CHUNKS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    AREA: tl.constexpr = KERNEL_ROWS * KERNEL_COLS
    # A target row is complete after this many further source rows.
    DELAY: tl.constexpr = KERNEL_ROWS - 1 if TRANSPOSED else 0
    plane = tl.program_id(0)
    top, bottom, chunks = _own_tile(first, end, BLOCK_ROWS, CHUNKS)
    source_ptr += plane_start(plane, origin, end)
    target_ptr += plane_start(plane, origin, end)
    weight_ptr += plane % HEADS * AREA

    wait_for_previous(EARLY)
    let_next_start(EARLY)
    if top >= bottom:
        return
    in_chunk = tl.arange(0, _CHUNK)[None, :]
    taps = tl.arange(0, WINDOW)[:, None] - (WINDOW - _CHUNK) // 2 - in_chunk + KERNEL_COLS // 2
    zeros = tl.zeros([CHUNKS, _CHUNK], tl.float32)
    matrices: tl.tuple = ()
    sums: tl.tuple = ()
    for kernel_row in tl.static_range(KERNEL_ROWS):
        index = kernel_row * KERNEL_COLS + taps
        pointers = weight_ptr + (AREA - 1 - index if TRANSPOSED else index)
        matrices = matrices + (tl.load(pointers, mask=(taps >= 0) & (taps < KERNEL_COLS), other=0.0),)
        sums = sums + (zeros,)

    cols = chunks + in_chunk
    for row in range(top - (KERNEL_ROWS - 1), bottom):
        windows = _load_row(source_ptr, row + DELAY, chunks, origin, source_first, end, WINDOW)
        moved: tl.tuple = ()
        for kernel_row in tl.static_range(KERNEL_ROWS):
            moved = moved + (dot(windows, matrices[kernel_row], sums[kernel_row - 1] if kernel_row else zeros),)
        sums = moved
        result = tl.where(cols <= row, sums[KERNEL_ROWS - 1], 0.0)
        limit = tl.where(row >= top, row_end(row), 0)
        tl.store(target_ptr + row_start(row, origin) + cols, result, mask=cols < limit)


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
    WINDOW: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    CHUNKS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = grad_ptr.dtype.element_ty
    plane = tl.program_id(0)
    top, bottom, chunks = _own_tile(first, end, BLOCK_ROWS, CHUNKS)
    source_ptr += plane_start(plane, origin, end)
    grad_ptr += plane_start(plane, origin, end)

    wait_for_previous(EARLY)
    let_next_start(EARLY)
    if top >= bottom:
        return
    no_grad = tl.zeros([_CHUNK, CHUNKS], DTYPE)
    grads: tl.tuple = ()  # of the rows that read the source's current one, the latest first
    sums: tl.tuple = ()
    for _ in tl.static_range(KERNEL_ROWS):
        grads, sums = grads + (no_grad,), sums + (tl.zeros([_CHUNK, WINDOW], tl.float32),)
    identity = (tl.arange(0, _CHUNK)[:, None] == tl.arange(0, _CHUNK)[None, :]).to(DTYPE)
    for row in range(top, bottom + KERNEL_ROWS - 1):
        windows = _load_row(source_ptr, row - (KERNEL_ROWS - 1), chunks, origin, origin, end, WINDOW)
        grad = _load_row(grad_ptr, row, chunks, origin, top, bottom, _CHUNK)
        # Neither the identity nor the `where` changes a value. After a product, a row stays in the tensor
        # cores' layout; and Triton prefetches nothing in a loop that hands a value on untouched.
        moved = (dot(identity, tl.trans(grad), None).to(DTYPE),)
        for kernel_row in tl.static_range(KERNEL_ROWS - 1):
            moved = moved + (tl.where(row > top, grads[kernel_row], no_grad),)
        added: tl.tuple = ()
        for kernel_row in tl.static_range(KERNEL_ROWS):
            added = added + (dot(moved[kernel_row], windows, sums[kernel_row]),)
        grads, sums = moved, added

    taps = tl.arange(0, WINDOW)
    diagonals = tl.arange(0, _CHUNK)[:, None] + taps[None, :] + (WINDOW - _CHUNK) // 2 - KERNEL_COLS // 2
    tile = tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
    terms_ptr += (tile.to(tl.int64) * tl.num_programs(0) + plane) * (KERNEL_ROWS * KERNEL_COLS) + taps
    for kernel_row in tl.static_range(KERNEL_ROWS):
        term = tl.sum(tl.gather(sums[kernel_row], diagonals % WINDOW, axis=1), axis=0)
        pointers = terms_ptr + kernel_row * KERNEL_COLS
        tl.store(pointers, tl.load(pointers, mask=taps < KERNEL_COLS) + term, mask=taps < KERNEL_COLS)


def convolve(source: Tensor, weight: Tensor, target: Tensor, band: Band) -> None:
    """Fills the band's rows. The source holds the earlier ones that they read, too."""
    _prepare(band, weight.shape, False, weight.device)(source, weight, target)


def convolve_backward(
    source: Tensor, grad: Tensor, weight: Tensor, source_grad: Tensor, terms: Tensor | None, band: Band
) -> None:
    """Fills `source_grad` in every row that the band read, and adds to `terms`, from `empty_conv_terms`."""
    if terms is not None:
        _prepare_weight_grad(band, weight.shape, weight.device)(source, grad, terms)
    _prepare(band, weight.shape, True, weight.device)(grad, weight, source_grad)


def conv_terms(weight: Tensor, largest: Band) -> Tensor:
    """Zeros for each program to add to. Without atomics, reruns give equal bits."""
    rows, chunks, _, _ = TUNE.get("wgrad", _GRAD_TILE)
    _, spans, row_tiles = _grid(largest, rows, chunks)
    return weight.new_zeros((largest.sequences * spans * row_tiles, *weight.shape), dtype=torch.float32)


TUNE = {}
_TILE = 64, 16, 6, None
_GRAD_TILE = 64, 16, 6, None


def _grid(band: Band, rows: int, chunks: int) -> tuple[int, int, int]:
    return band.planes, ceil_div(band.end, chunks * _CHUNK.value), ceil_div(band.rows, rows)


def _sizes(weight_shape: torch.Size) -> dict[str, int]:
    _, _, rows, cols = weight_shape
    return {"KERNEL_ROWS": rows, "KERNEL_COLS": cols, "WINDOW": next_power_of_2(_CHUNK.value + cols - 1)}


@remember
def _prepare(band: Band, weight_shape: torch.Size, transposed: bool, device: torch.device) -> Launch:
    rows, chunks, stages, regs = TUNE.get("conv", _TILE)
    target = band.with_earlier(weight_shape[2] - 1) if transposed else band
    return Launch(
        convolve_band_kernel, _grid(target, rows, chunks), source_first=band.first if transposed else band.origin,
        **target.arguments, **_sizes(weight_shape), TRANSPOSED=transposed, BLOCK_ROWS=rows, CHUNKS=chunks,
        maxnreg=regs, num_warps=1, num_stages=stages, **early_launch(device),
    )  # fmt: skip


@remember
def _prepare_weight_grad(band: Band, weight_shape: torch.Size, device: torch.device) -> Launch:
    rows, chunks, stages, regs = TUNE.get("wgrad", _GRAD_TILE)
    return Launch(
        conv_weight_grad_kernel, _grid(band, rows, chunks), **band.arguments, **_sizes(weight_shape),
        maxnreg=regs, BLOCK_ROWS=rows, CHUNKS=chunks, num_warps=1, num_stages=stages, **early_launch(device),
    )  # fmt: skip
