"""The convolutions in a step of generation, which has so few rows that convolve.py's loop is unrolled.

The compiler then drops the products that no row needs. The probabilities are not stored either: the second
convolution computes them from the logits as it loads those.
"""

import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.dependent_launch import pdl_launch_dependents, pdl_wait
from kcli.kernels.common.softmax import exp
from kcli.kernels.mta.layer.bands import BAND_ARGUMENTS, Band, plane_start, row_start
from kcli.kernels.mta.layer.config import last_rows_config
from kcli.kernels.mta.layer.documents import document_at, is_visible
from kcli.kernels.mta.layer.precision import dot_parts_each, split
from kcli.kernels.mta.layer.softmax import load_stats
from kcli.kernels.mta.layer.strips import (
    CHUNK,
    Rows,
    in_rows,
    load_row,
    repeated,
    strip_cols,
    toeplitz_matrix,
    window_of,
)
from kcli.kernels.runtime.config import configured
from kcli.kernels.runtime.integers import ceil_div
from kcli.kernels.runtime.launch import Launch, cache_by_layout, compiler_options, pdl_options


@triton.jit(do_not_specialize=["stats_stride", *BAND_ARGUMENTS])
def convolve_last_rows_kernel(
    source_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    target_ptr: tl.tensor,
    documents_ptr: tl.tensor,  # or None
    stats_ptr: tl.tensor,  # of the source's rows, if it holds logits; or None
    stats_stride: tl.tensor,
    origin: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr,
    SOURCES: tl.constexpr,
    TARGETS: tl.constexpr,
    KERNEL_ROWS: tl.constexpr,
    KERNEL_COLS: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKS: tl.constexpr,
    PREFETCH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = weight_ptr.dtype.element_ty
    sequence, head, strip = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS, tl.program_id(1)
    weight_ptr += head * (KERNEL_ROWS * KERNEL_COLS)
    source_ptr += plane_start(tl.program_id(0), origin, end)
    target_ptr += plane_start(tl.program_id(0), origin, end)
    cols, window_cols = strip_cols(strip, CHUNK, CHUNKS), strip_cols(strip, WINDOW, CHUNKS)

    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    # Loads do not move up past a barrier, so all that can come first does.
    matrices: tl.tuple = ()
    for kernel_row in tl.static_range(KERNEL_ROWS):
        matrix = toeplitz_matrix(weight_ptr, kernel_row, KERNEL_ROWS, KERNEL_COLS, WINDOW, TRANSPOSED=False)
        matrices = matrices + (matrix,)
    stats: tl.tuple = ()
    if stats_ptr is not None:
        stats_ptr += sequence.to(tl.int64) * stats_stride + head
        for step in tl.static_range(SOURCES):
            stats = stats + (load_stats(stats_ptr + step * 2 * HEADS, True, HEADS),)
    first_key, first_stored, _ = document_at(documents_ptr, sequence, end - 1, length)
    if first_stored >= (strip + 1) * CHUNKS * CHUNK:
        return
    rows = Rows(first_key, end, first_stored)  # earlier ones are padding, which the softmax masks
    loaded: tl.tuple = ()
    for step in tl.static_range(PREFETCH):
        loaded = loaded + (load_row(source_ptr, rows, end - SOURCES + step, window_cols, origin),)
    zeros = tl.zeros([CHUNK, CHUNKS], tl.float32)
    sums = repeated(zeros, KERNEL_ROWS)
    for step in tl.static_range(SOURCES):
        row, windows = end - SOURCES + step, loaded[step]
        if step + PREFETCH < SOURCES:
            loaded = loaded + (load_row(source_ptr, rows, row + PREFETCH, window_cols, origin),)
        if stats_ptr is not None:
            row_max, normaliser = stats[step]
            probs = exp(windows - row_max) * normaliser
            windows = tl.where(in_rows(rows, row, window_cols), probs, 0.0).to(DTYPE)
        sums = dot_parts_each(matrices, split(tl.trans(windows), DTYPE), (zeros,) + sums[:-1])
        if step >= SOURCES - TARGETS:
            result = tl.where(is_visible(cols, first_key, row), tl.trans(sums[KERNEL_ROWS - 1]), 0.0)
            tl.store(target_ptr + row_start(row, origin) + cols, result, in_rows(rows, row, cols))


def can_unroll(weight: Tensor | None) -> bool:
    """A larger one would spill, and take minutes to compile."""
    return weight is None or (weight.itemsize == 2 and weight.shape[2] <= 8 and window_of(weight) <= 32)


def convolve_last_rows(
    source: Tensor,
    weight: Tensor,
    target: Tensor,
    documents: Tensor | None,
    band: Band,
    stats: Tensor | None = None,
) -> None:
    """`convolve` for rows of one document, after any padding. With `stats`, it convolves their softmax."""
    launch = _prepare((weight,), (band, 0 if stats is None else stats.stride(0)))
    launch(source, weight, target, documents, stats)


@cache_by_layout
def _prepare(tensors: tuple[Tensor], options: tuple[Band, int]) -> Launch:
    (weight,), (band, stats_stride) = tensors, options
    _, _, kernel_rows, kernel_cols = weight.shape
    sources = band.with_earlier(kernel_rows - 1).rows
    problem = {"kernel": (kernel_rows, kernel_cols), "dtype": weight.dtype, "logits": stats_stride > 0}
    config = configured(last_rows_config(), weight.device, **problem)
    return Launch(
        convolve_last_rows_kernel,
        (band.planes, ceil_div(band.end, config.block_cols)),
        stats_stride=stats_stride,
        **band.arguments,
        SOURCES=sources,
        TARGETS=band.rows,
        KERNEL_ROWS=kernel_rows,
        KERNEL_COLS=kernel_cols,
        WINDOW=window_of(weight),
        PREFETCH=min(config.prefetch, sources),
        CHUNKS=config.block_cols // CHUNK.value,
        **compiler_options(config),
        **pdl_options(weight.device),
    )
