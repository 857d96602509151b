"""The gradient of a convolution's weight: that of its Toeplitz matrices, summed along their diagonals.

A CTA goes down a strip (strips.py), and adds to a partial of its own, so that the sum is deterministic.

Before the softmax, each row of the gradient sums to 0, so any constant may be subtracted from a row of
scores. Subtracting one of them keeps a large common offset from magnifying the 16-bit operands' rounding.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.dependent_launch import pdl_launch_dependents, pdl_wait
from kcli.kernels.mta.layer.bands import BAND_ARGUMENTS, Band, plane_start, row_start
from kcli.kernels.mta.layer.config import ConvConfig, conv_grad_config
from kcli.kernels.mta.layer.documents import document_at
from kcli.kernels.mta.layer.precision import dot_parts_each, narrowed
from kcli.kernels.mta.layer.strips import (
    CHUNK,
    Rows,
    choose_block_rows,
    count_tiles,
    cta_tile,
    in_registers,
    load_row,
    repeated,
    skip_if_unstored,
    strip_cols,
    strip_launch,
    window_of,
)
from kcli.kernels.runtime.config import configured
from kcli.kernels.runtime.launch import Launch, cache_by_layout


@triton.jit(do_not_specialize=["planes", "block_rows", *BAND_ARGUMENTS])
def conv_weight_grad_kernel(
    source_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    documents_ptr: tl.tensor,  # or None
    origin: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    length: tl.tensor,
    planes: tl.tensor,
    block_rows: tl.tensor,
    HEADS: tl.constexpr,
    KERNEL_ROWS: tl.constexpr,
    KERNEL_COLS: tl.constexpr,
    OF_SCORES: tl.constexpr,
    WINDOW: tl.constexpr,
    UNROLL: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    tile = cta_tile(planes, first, end, block_rows)
    sequence = tile.plane // HEADS
    source_ptr += plane_start(tile.plane, origin, end)
    grad_ptr += plane_start(tile.plane, origin, end)

    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    top, bottom = skip_if_unstored(documents_ptr, sequence, tile, tile.top, length), tile.bottom
    if top >= bottom:
        return
    sums = repeated(tl.zeros([CHUNK, WINDOW], tl.float32), KERNEL_ROWS)
    cols, window_cols = strip_cols(tile.strip, CHUNK), strip_cols(tile.strip, WINDOW)
    while top < bottom:
        first_key, first_stored, document_end = document_at(documents_ptr, sequence, top, length)
        targets = Rows(top, tl.minimum(bottom, document_end), first_stored)
        sources = Rows(tl.maximum(origin, first_key), targets.end, first_stored)
        if OF_SCORES:
            source_rows = top - (KERNEL_ROWS - 1) + tl.arange(0, 128)  # at least block_rows + KERNEL_ROWS
            centre_ptrs = source_ptr + row_start(source_rows, origin) + (first_key + source_rows) // 2
            centres = tl.load(centre_ptrs, (source_rows >= sources.first) & (source_rows < sources.end), 0.0)
        # Of the rows that read the source's current one, the latest first.
        grads = repeated(tl.zeros([CHUNK, CHUNK], grad_ptr.dtype.element_ty), KERNEL_ROWS)
        for first_row in range(top, targets.end + KERNEL_ROWS - 1, UNROLL):
            for step in tl.static_range(UNROLL):
                row = first_row + step
                windows = load_row(source_ptr, sources, row - (KERNEL_ROWS - 1), window_cols, origin)
                if OF_SCORES:
                    windows -= tl.sum(tl.where(source_rows == row - (KERNEL_ROWS - 1), centres, 0.0))
                grad = load_row(grad_ptr, targets, row, cols, origin)
                grads = (in_registers(tl.trans(grad)),) + grads[:-1]
                sums = dot_parts_each(grads, (narrowed(windows, grad.dtype),), sums)
        if documents_ptr is None:
            top = bottom
        else:
            top = skip_if_unstored(documents_ptr, sequence, tile, targets.end, length)

    taps = tl.arange(0, WINDOW)
    diagonals = tl.arange(0, CHUNK)[:, None] + taps[None, :] + (WINDOW - CHUNK) // 2 - KERNEL_COLS // 2
    partials_ptr += tl.program_id(0).to(tl.int64) * (KERNEL_ROWS * KERNEL_COLS)
    for kernel_row in tl.static_range(KERNEL_ROWS):
        partial = tl.sum(tl.gather(sums[kernel_row], diagonals % WINDOW, axis=1), axis=0)
        pointers = partials_ptr + kernel_row * KERNEL_COLS + taps
        tl.store(pointers, tl.load(pointers, mask=taps < KERNEL_COLS) + partial, mask=taps < KERNEL_COLS)


def conv_partials(weight: Tensor, largest: Band, has_documents: bool, *, of_scores: bool) -> Tensor:
    """Zeros for each CTA."""
    size = _count_partials((weight,), (largest, has_documents, of_scores))
    return weight.new_zeros(size, dtype=torch.float32)


def add_conv_weight_grad(
    source: Tensor,
    grad: Tensor,
    weight: Tensor,
    partials: Tensor,
    documents: Tensor | None,
    band: Band,
    largest: Band,
    *,
    of_scores: bool,
) -> None:
    _prepare((weight,), (band, largest, documents is not None, of_scores))(source, grad, partials, documents)


def _plan(weight: Tensor, largest: Band, has_documents: bool, of_scores: bool) -> tuple[ConvConfig, int]:
    """One config and one height for all bands, since they share the partials."""
    config = conv_grad_config(weight.shape[2], window_of(weight), weight.itemsize, of_scores)
    config = configured(
        config, weight.device, weight=tuple(weight.shape), dtype=weight.dtype, of_scores=of_scores
    )
    return config, choose_block_rows(largest, weight, config, has_documents)


@cache_by_layout
def _count_partials(tensors: tuple[Tensor], options: tuple[Band, bool, bool]) -> int:
    (weight,), (largest, _, _) = tensors, options
    _, block_rows = _plan(weight, *options)
    return count_tiles(largest, block_rows) * largest.sequences * weight.numel()


@cache_by_layout
def _prepare(tensors: tuple[Tensor], options: tuple[Band, Band, bool, bool]) -> Launch:
    (weight,), (band, largest, has_documents, of_scores) = tensors, options
    config, block_rows = _plan(weight, largest, has_documents, of_scores)
    return strip_launch(conv_weight_grad_kernel, weight, band, config, block_rows, OF_SCORES=of_scores)
