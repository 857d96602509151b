"""A convolution's backward pass: the transposed convolution, and the weight's gradient from the same windows.

A CTA goes down a strip (strips.py) of the source. The weight's gradient is that of its Toeplitz matrices,
summed along their diagonals. Each CTA adds to a partial of its own, so that the sum is deterministic.

Before the softmax, each row of the gradient sums to 0, so any constant may be subtracted from a row of
scores. Subtracting one of them keeps a large common offset from magnifying the 16-bit operands' rounding. The
zeros around the row must lose it too, so the strips then start further left and further up.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.dependent_launch import pdl_launch_dependents, pdl_wait
from kcli.kernels.mta.layer.bands import ALIGNMENT, BAND_ARGUMENTS, Band, plane_start, row_start
from kcli.kernels.mta.layer.config import ConvGradConfig, conv_grad_config
from kcli.kernels.mta.layer.convolve import convolve_transposed
from kcli.kernels.mta.layer.documents import document_at, is_visible
from kcli.kernels.mta.layer.precision import dot_each, dot_parts_each, narrowed
from kcli.kernels.mta.layer.strips import (
    CHUNK,
    Rows,
    Strips,
    cta_cols,
    cta_rows,
    in_registers,
    in_rows,
    load_row,
    repeated,
    skip_if_unstored,
    strip_launch,
    toeplitz_matrices,
    window_of,
)
from kcli.kernels.runtime.config import configured
from kcli.kernels.runtime.launch import Launch, cache_by_layout


@triton.jit(do_not_specialize=["grad_first", "block_rows", *BAND_ARGUMENTS])
def convolve_backward_kernel(
    source_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    source_grad_ptr: tl.tensor,  # or None
    documents_ptr: tl.tensor,  # or None
    grad_first: tl.tensor,
    origin: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    length: tl.tensor,
    block_rows: tl.tensor,
    HEADS: tl.constexpr,
    KERNEL_ROWS: tl.constexpr,
    KERNEL_COLS: tl.constexpr,
    OF_SCORES: tl.constexpr,
    LEFT: tl.constexpr,
    LEAD: tl.constexpr,
    WINDOW: tl.constexpr,
    UNROLL: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    sequence = tl.program_id(0) // HEADS
    source_ptr += plane_start(tl.program_id(0), origin, end)
    grad_ptr += plane_start(tl.program_id(0), origin, end)

    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    top, bottom = cta_rows(documents_ptr, sequence, first, end, length, block_rows, LEAD)
    if top >= bottom:
        return
    sums = repeated(tl.zeros([CHUNK, WINDOW], tl.float32), KERNEL_ROWS)
    cols, window_cols = cta_cols(CHUNK, LEFT), cta_cols(WINDOW, LEFT)
    if source_grad_ptr is not None:
        source_grad_ptr += plane_start(tl.program_id(0), origin, end)
        matrices = toeplitz_matrices(weight_ptr, HEADS, KERNEL_ROWS, KERNEL_COLS, WINDOW, TRANSPOSED=True)
    zeros = tl.zeros([CHUNK, CHUNK], tl.float32)
    while top < bottom:
        first_key, first_stored, document_end = document_at(documents_ptr, sequence, top, length)
        own = Rows(top, tl.minimum(bottom, document_end), first_stored)
        grads = Rows(grad_first, tl.minimum(end, document_end), first_stored)
        queue = repeated(zeros, KERNEL_ROWS)
        if OF_SCORES:
            source_rows = top + tl.arange(0, 128)  # at least block_rows
            centre_ptrs = source_ptr + row_start(source_rows, origin) + (first_key + source_rows) // 2
            centres = tl.load(centre_ptrs, source_rows < own.end, 0.0)
        # The rows that the gradient's current one read, the latest first.
        sources = repeated(
            narrowed(zeros.to(source_ptr.dtype.element_ty), grad_ptr.dtype.element_ty), KERNEL_ROWS
        )
        for first_row in range(top, own.end + KERNEL_ROWS - 1, UNROLL):
            for step in tl.static_range(UNROLL):
                row = first_row + step
                source = tl.trans(load_row(source_ptr, own, row, cols, origin))
                windows = load_row(grad_ptr, grads, row, window_cols, origin)
                if OF_SCORES:
                    source = narrowed(
                        source - tl.sum(tl.where(source_rows == row, centres, 0.0)), windows.dtype
                    )
                else:
                    source = in_registers(source)
                sources = (source,) + sources[:-1]
                sums = dot_parts_each(sources, (windows,), sums)
                if source_grad_ptr is not None:
                    queue = dot_each(matrices, tl.trans(windows), (zeros,) + queue[:-1])
                    done = row - (KERNEL_ROWS - 1)
                    result = tl.where(
                        is_visible(cols, first_key, done), tl.trans(queue[KERNEL_ROWS - 1]), 0.0
                    )
                    tl.store(
                        source_grad_ptr + row_start(done, origin) + cols, result, in_rows(own, done, cols)
                    )
        if documents_ptr is None:
            top = bottom
        else:
            top = skip_if_unstored(documents_ptr, sequence, own.end, bottom, length)

    taps = tl.arange(0, WINDOW)
    diagonals = tl.arange(0, CHUNK)[:, None] + taps[None, :] + (WINDOW - CHUNK) // 2 - KERNEL_COLS // 2
    tile = tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
    partials_ptr += (tile.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)) * (KERNEL_ROWS * KERNEL_COLS)
    for kernel_row in tl.static_range(KERNEL_ROWS):
        partial = tl.sum(tl.gather(sums[kernel_row], diagonals % WINDOW, axis=1), axis=0)
        pointers = partials_ptr + (KERNEL_ROWS - kernel_row) * KERNEL_COLS - 1 - taps
        tl.store(pointers, tl.load(pointers, mask=taps < KERNEL_COLS) + partial, mask=taps < KERNEL_COLS)


def conv_partials(weight: Tensor, largest: Band, has_documents: bool, *, of_scores: bool) -> Tensor:
    """Zeros for each CTA: [row blocks, strips · sequences, *weight.shape]."""
    return weight.new_zeros(
        _partials_shape((weight,), (largest, has_documents, of_scores)), dtype=torch.float32
    )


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
    fused = False
    if partials is not None:
        launch, fused = _prepare((weight,), (band, partials.shape[0], of_scores))
        launch(source, grad, partials, weight, source_grad if fused else None, documents)
    if not fused:
        convolve_transposed(grad, weight, source_grad, documents, band)


def _config(weight: Tensor) -> ConvGradConfig:
    """One for all bands, since they share the partials."""
    config = conv_grad_config(weight.shape[2], window_of(weight), weight.itemsize)
    return configured(config, weight.device, weight=tuple(weight.shape), dtype=weight.dtype)


def _strips(weight: Tensor, of_scores: bool) -> Strips:
    if not of_scores:
        return Strips()
    left = max(CHUNK.value, window_of(weight) // 2)
    return Strips(left, lead=max(ALIGNMENT.value, left + weight.shape[2] + weight.shape[3] // 2))


@cache_by_layout
def _partials_shape(tensors: tuple[Tensor], options: tuple[Band, bool, bool]) -> tuple[int, ...]:
    (weight,), (largest, has_documents, of_scores) = tensors, options
    strips = _strips(weight, of_scores)
    row_blocks = strips.count_row_blocks(largest, weight, _config(weight), has_documents)
    return row_blocks, strips.count(largest) * largest.sequences, *weight.shape


@cache_by_layout
def _prepare(tensors: tuple[Tensor], options: tuple[Band, int, bool]) -> tuple[Launch, bool]:
    (weight,), (band, row_blocks, of_scores) = tensors, options
    config, strips = _config(weight), _strips(weight, of_scores)
    read = band.with_earlier(weight.shape[2] - 1)
    arguments = {"grad_first": band.first, "OF_SCORES": of_scores, "LEFT": strips.left, "LEAD": strips.lead}
    grid = strips.count(read), row_blocks
    return strip_launch(convolve_backward_kernel, weight, read, config, grid, **arguments), bool(config.fused)
