"""Each head's convolution over (query, key), and its transpose, on the tensor cores.

A CTA goes down a strip (strips.py). Each row of the weight adds to a different row of the result, so those
sums stay in registers, in a queue that shifts at every step. The queue starts anew at each document, so that
no row reads another's.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.dependent_launch import pdl_launch_dependents, pdl_wait
from kcli.kernels.mta.layer.bands import BAND_ARGUMENTS, Band, plane_start, row_start
from kcli.kernels.mta.layer.config import conv_config
from kcli.kernels.mta.layer.documents import document_at, is_visible
from kcli.kernels.mta.layer.precision import dot_parts_each, split
from kcli.kernels.mta.layer.strips import (
    CHUNK,
    Rows,
    choose_block_rows,
    cta_tile,
    in_registers,
    in_rows,
    load_row,
    repeated,
    skip_if_unstored,
    strip_cols,
    strip_launch,
    toeplitz_matrix,
    window_of,
)
from kcli.kernels.runtime.config import configured
from kcli.kernels.runtime.launch import Launch, cache_by_layout


@triton.jit(do_not_specialize=["source_first", "planes", "block_rows", *BAND_ARGUMENTS])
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
    planes: tl.tensor,
    block_rows: tl.tensor,
    HEADS: tl.constexpr,
    KERNEL_ROWS: tl.constexpr,
    KERNEL_COLS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    WINDOW: tl.constexpr,
    UNROLL: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    LATER: tl.constexpr = KERNEL_ROWS - 1 if TRANSPOSED else 0  # the rows after its own that a row reads
    tile = cta_tile(planes, first, end, block_rows)
    sequence = tile.plane // HEADS
    source_ptr += plane_start(tile.plane, origin, end)
    target_ptr += plane_start(tile.plane, origin, end)
    weight_ptr += tile.plane % HEADS * (KERNEL_ROWS * KERNEL_COLS)

    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    top, bottom = skip_if_unstored(documents_ptr, sequence, tile, tile.top, length), tile.bottom
    if top >= bottom:
        return
    matrices: tl.tuple = ()
    for kernel_row in tl.static_range(KERNEL_ROWS):
        matrix = toeplitz_matrix(weight_ptr, kernel_row, KERNEL_ROWS, KERNEL_COLS, WINDOW, TRANSPOSED)
        matrices = matrices + (in_registers(matrix),)

    cols, window_cols = strip_cols(tile.strip, CHUNK), strip_cols(tile.strip, WINDOW)
    zeros = tl.zeros([CHUNK, CHUNK], tl.float32)
    while top < bottom:
        first_key, first_stored, document_end = document_at(documents_ptr, sequence, top, length)
        sources = Rows(tl.maximum(source_first, first_key), tl.minimum(end, document_end), first_stored)
        targets = Rows(top, tl.minimum(bottom, document_end), first_stored)
        sums = repeated(zeros, KERNEL_ROWS)
        first_step = tl.minimum(top, tl.maximum(top - (KERNEL_ROWS - 1), sources.first - LATER))
        for first_row in range(first_step, targets.end, UNROLL):
            for step in tl.static_range(UNROLL):
                row = first_row + step
                windows = tl.trans(load_row(source_ptr, sources, row + LATER, window_cols, origin))
                parts = split(windows, weight_ptr.dtype.element_ty)
                sums = dot_parts_each(matrices, parts, (zeros,) + sums[:-1])
                result = tl.where(is_visible(cols, first_key, row), tl.trans(sums[KERNEL_ROWS - 1]), 0.0)
                tl.store(target_ptr + row_start(row, origin) + cols, result, in_rows(targets, row, cols))
        if documents_ptr is None:
            top = bottom
        else:
            top = skip_if_unstored(documents_ptr, sequence, tile, targets.end, length)


class _Options(NamedTuple):
    band: Band
    has_documents: bool
    transposed: bool = False
    fp32_source: bool = False  # beside a 16-bit weight


def convolve(source: Tensor, weight: Tensor, target: Tensor, documents: Tensor | None, band: Band) -> None:
    """Fills the band's rows. The source also holds the earlier rows that they read."""
    options = _Options(band, documents is not None, fp32_source=source.dtype != weight.dtype)
    _prepare((weight,), options)(source, weight, target, documents)


def convolve_transposed(
    grad: Tensor, weight: Tensor, source_grad: Tensor, documents: Tensor | None, band: Band
) -> None:
    """Fills `source_grad` in every row that the band read."""
    options = _Options(band, documents is not None, transposed=True)
    _prepare((weight,), options)(grad, weight, source_grad, documents)


@cache_by_layout
def _prepare(tensors: tuple[Tensor], options: _Options) -> Launch:
    (weight,), (band, has_documents, transposed, fp32_source) = tensors, options
    config = conv_config(weight.shape[2], window_of(weight), weight.dtype, fp32_source)
    problem = band.problem(weight.itemsize) | {"kernel": tuple(weight.shape[2:]), "fp32_source": fp32_source}
    config = configured(config, weight.device, **problem)
    target = band.with_earlier(weight.shape[2] - 1) if transposed else band
    return strip_launch(
        convolve_band_kernel,
        weight,
        target,
        config,
        choose_block_rows(target, weight, config, has_documents),
        source_first=band.first if transposed else band.origin,
        TRANSPOSED=transposed,
    )
