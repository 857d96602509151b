"""The backward's first pass: gradients of the weight and the bias, and each row's mean gradient.

The gradient of the transposed band's matrix is probs[m, col] · grad_out[k, col + tap · dilation − left]ᵀ, a
product over columns. A program is one warp. It owns one tile of that gradient, and adds up its share of the
bands, each as far as the diagonal. It keeps the entries that hold a weight, and a second kernel adds those
up: without atomics, reruns give equal bits.

The softmax's backward needs each row's Σ probs · grad_probs. That is the same product, times the matrix and
summed over k and taps. So it comes almost free, and the probabilities' gradient is never stored. Sparsemax
takes its mean evenly over the support, which needs a launch of its own.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.dependent_launch import early_launch, let_next_start, wait_for_previous
from kcli.kernels.common.numerics import dot
from kcli.kernels.mta.scores.fragments import RUN, as_rows_by_cols, summing_cols
from kcli.kernels.mta.scores.tiles import (
    STAGES,
    Matrix,
    is_narrow,
    load_probs,
    load_shifted,
    load_stats,
    open_rows,
    prefetch,
)
from kcli.kernels.mta.scores.toeplitz import (
    Band,
    band_rows,
    count_bands,
    load_matrix,
    matrix_at,
    sources_of,
    targets_of,
    weight_index,
)
from kcli.kernels.runtime.device import processor_count
from kcli.kernels.runtime.launch import Launch, remember


@triton.jit(do_not_specialize=["batches", "bands"])
def weight_grad_kernel(
    scores_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    matrix_ptr: tl.tensor,
    terms_ptr: tl.tensor,  # [every weight and then every bias, shares, ROWS]; or None
    means_ptr: tl.tensor,  # [B, C_in, L, steps · SPLITS]; or None
    scores_strides: tl.tuple,
    grad_strides: tl.tuple,
    length: tl.tensor,
    out_length: tl.tensor,
    batches: tl.tensor,
    bands: tl.tensor,
    BAND: tl.constexpr,
    SPARSE: tl.constexpr,
    NARROW: tl.constexpr,
    PREFETCH: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    STEPS: tl.constexpr = BAND.K_TILES * BAND.PASSES
    DTYPE: tl.constexpr = matrix_ptr.dtype.element_ty
    step = tl.program_id(0) % STEPS
    m_tile = tl.program_id(0) // STEPS % BAND.M_TILES
    group = tl.program_id(0) // (STEPS * BAND.M_TILES)
    share, shares = tl.program_id(1), tl.num_programs(1)
    first_m, first_k = m_tile * BAND.BLOCK_M, step // BAND.PASSES * BAND.BLOCK_K
    first_tap = step % BAND.PASSES * BAND.TAPS
    m, k = first_m + tl.arange(0, BAND.BLOCK_M)[:, None], first_k + tl.arange(0, BAND.BLOCK_K)[None, :]
    slot_m, cols = summing_cols(BAND.BLOCK_M, BLOCK_COLS)
    slot_k, grad_cols = summing_cols(BAND.BLOCK_K, BLOCK_COLS)
    grad_cols += step % BAND.PASSES * (RUN * BAND.COL_DILATION)
    all_scores = Matrix(scores_ptr, scores_strides, length)
    all_grads = Matrix(grad_ptr, grad_strides, out_length)

    wait_for_previous(EARLY)
    let_next_start(EARLY)
    zeros = tl.zeros([BAND.BLOCK_M, BAND.BLOCK_K], tl.float32)
    totals: tl.tuple = ()
    for _ in tl.static_range(BAND.TAPS):
        totals = totals + (zeros,)
    # A product with ones adds up the columns without passing values between threads.
    ones = tl.full([16, BLOCK_COLS], 1.0, DTYPE)
    bias_sums = tl.zeros([16, BAND.BLOCK_K], tl.float32)
    for item in range(share, bands * batches * SPLITS, shares):
        split, batch = item % SPLITS, item // SPLITS % batches
        first_row, last_row = band_rows(bands - 1 - item // SPLITS // batches, BAND)  # the longest first
        # The bias also reaches outputs that read only padding, so bands and tiles may lie outside the scores.
        first_row, last_row = first_row + min(BAND.TOP, 0), last_row + min(BAND.TOP, 0)
        last_col = tl.maximum(
            last_row, (last_row - BAND.TOP) // BAND.ROW_STRIDE * BAND.COL_STRIDE + BAND.LEFT
        )
        channels, rows = targets_of(first_m + slot_m, group, first_row, BAND)
        scores = open_rows(all_scores, batch, channels, rows)
        stats = load_stats(stats_ptr, batch * (BAND.GROUPS * BAND.TARGETS) + channels, scores, SPARSE)
        channels, rows = sources_of(first_k + slot_k, group, first_row, BAND)
        grad = open_rows(all_grads, batch, channels, rows, BAND.ROW_STRIDE)

        lane = tl.arange(0, 32)[:, None]  # a row for each thread to prefetch
        channels, rows = targets_of(first_m + lane, group, first_row, BAND)
        next_scores = open_rows(all_scores, batch, channels, rows)
        channels, rows = sources_of(first_k + lane, group, first_row, BAND)
        next_grad = open_rows(all_grads, batch, channels, rows, BAND.ROW_STRIDE)

        sums: tl.tuple = ()
        for _ in tl.static_range(BAND.TAPS):
            sums = sums + (zeros,)
        for tile in range(min(BAND.LEFT, 0) // BLOCK_COLS + split, last_col // BLOCK_COLS + 1, SPLITS):
            if PREFETCH:
                prefetch(next_scores, (tile + SPLITS) * BLOCK_COLS)
                prefetch(next_grad, (tile + SPLITS) * BLOCK_COLS)
            probs = load_probs(scores, cols + tile * BLOCK_COLS, stats, NARROW)
            if SPARSE and means_ptr is not None:
                probs = (probs > 0).to(tl.float32)
            probs = as_rows_by_cols(probs, BLOCK_COLS).to(DTYPE)
            shifted = load_shifted(grad, grad_cols + tile * BLOCK_COLS, (), BAND, NARROW)
            updated: tl.tuple = ()
            for tap in tl.static_range(BAND.TAPS):
                grads = tl.trans(as_rows_by_cols(shifted[tap], BLOCK_COLS)).to(DTYPE)
                updated = updated + (dot(probs, grads, sums[tap]),)
                if tap == 0 and terms_ptr is not None:
                    bias_sums = dot(ones, grads, bias_sums)
            sums = updated

        if means_ptr is not None:
            weighted = zeros
            for tap in tl.static_range(BAND.TAPS):
                matrix = load_matrix(matrix_at(matrix_ptr, group, m_tile, step, tap, BAND), BAND)
                # A NaN in a row outside the window would survive the matrix's zeros.
                weighted += tl.where(matrix == 0, 0.0, sums[tap]) * matrix.to(tl.float32)
            channels_m, rows_m = targets_of(m, group, first_row, BAND)
            row = (batch * (BAND.GROUPS * BAND.TARGETS) + channels_m).to(tl.int64) * length + rows_m
            tl.store(
                means_ptr + (row * STEPS + step) * SPLITS + split, tl.sum(weighted, axis=1, keep_dims=True),
                mask=(rows_m >= 0) & (rows_m < length),
            )  # fmt: skip
        added: tl.tuple = ()
        for tap in tl.static_range(BAND.TAPS):
            added = added + (totals[tap] + sums[tap],)
        totals = added

    if terms_ptr is not None:
        for tap in tl.static_range(BAND.TAPS):
            index, is_weight = weight_index(m, k, first_tap + tap, group, BAND)
            term = (index.to(tl.int64) * shares + share) * BAND.ROWS + m // BAND.TARGETS
            tl.store(terms_ptr + term, totals[tap], mask=is_weight)
        if m_tile == 0 and first_tap == 0:
            WEIGHTS: tl.constexpr = (
                BAND.GROUPS * BAND.TARGETS * BAND.SOURCES * BAND.KERNEL_ROWS * BAND.KERNEL_COLS
            )
            bias = WEIGHTS + group * BAND.SOURCES + k % BAND.SOURCES
            bias_term = (bias.to(tl.int64) * shares + share) * BAND.ROWS + k // BAND.SOURCES
            bias_sum = tl.sum(bias_sums, axis=0, keep_dims=True) / 16
            tl.store(terms_ptr + bias_term, bias_sum, mask=k < BAND.ROWS * BAND.SOURCES)


@triton.jit(do_not_specialize=["terms"])
def sum_terms_kernel(
    terms_ptr: tl.tensor,
    weight_grad_ptr: tl.tensor,
    bias_grad_ptr: tl.tensor,
    terms: tl.tensor,
    WEIGHTS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    parameter = tl.program_id(0)
    terms_ptr += parameter.to(tl.int64) * terms
    sums = tl.zeros([BLOCK], tl.float32)
    wait_for_previous(EARLY)
    let_next_start(EARLY)
    for first in range(0, terms, BLOCK):
        offsets = first + tl.arange(0, BLOCK)
        sums += tl.load(terms_ptr + offsets, mask=offsets < terms, other=0.0)
    if parameter < WEIGHTS:
        tl.store(weight_grad_ptr + parameter, tl.sum(sums))
    else:
        tl.store(bias_grad_ptr + parameter - WEIGHTS, tl.sum(sums))


def weight_grads_and_means(
    grad_out: Tensor,
    scores: Tensor,
    stats: Tensor,
    matrix: Tensor,
    band: Band,
    *,
    needs_parameters: bool,
    needs_means: bool,
) -> tuple[list[Tensor], Tensor | None]:
    """The weight's and the bias's gradients, and the parts that add up to each row's mean."""
    sparse = stats.shape[3] == 3
    multiply, add_up, terms_size, means_shape = _prepare(
        band, scores.shape, scores.stride(), grad_out.stride(), grad_out.shape[3], sparse,
        scores.itemsize, scores.device,
    )  # fmt: skip
    terms = stats.new_empty(terms_size) if needs_parameters else None
    means = stats.new_empty(means_shape) if needs_means else None
    if sparse and needs_parameters and needs_means:
        multiply(scores, stats, grad_out, matrix, None, means)
        multiply(scores, stats, grad_out, matrix, terms, None)
    else:
        multiply(scores, stats, grad_out, matrix, terms, means)
    if terms is None:
        return [], means
    shape = band.GROUPS * band.SOURCES, band.TARGETS, band.KERNEL_ROWS, band.KERNEL_COLS
    grads = [matrix.new_empty(shape), matrix.new_empty(shape[0])]
    add_up(terms, *grads)
    return grads, means


def _choose_tile(band: Band, length: int, itemsize: int) -> tuple[int, int, int]:
    """BLOCK_COLS, how many programs split a band's columns, and programs a processor, as measured on an H100.

    The first two shape the scores' gradient's rounding, and so must not depend on the batch.
    """
    splits = 1 if length <= 512 else max(1, 4 // (band.K_TILES * band.PASSES))
    if itemsize == 4 or length <= 128 or band.BLOCK_M > 16 or (3 if is_narrow(length) else 5) < band.TAPS:
        return 32, splits, 8
    return 2048 // band.BLOCK_K // (2 if band.TAPS > 3 else 1), splits, 8


@remember
def _prepare(
    band: Band,
    shape: torch.Size,
    scores_strides: tuple[int, ...],
    grad_strides: tuple[int, ...],
    out_length: int,
    sparse: bool,
    itemsize: int,
    device: torch.device,
) -> tuple[Launch, Launch, int, tuple[int, ...]]:
    batch, channels, length, _ = shape
    block_cols, splits, load = _choose_tile(band, length, itemsize)
    steps = band.K_TILES * band.PASSES
    tiles = band.GROUPS * band.M_TILES * steps
    end = max(length, (out_length - 1) * band.ROW_STRIDE + 1 + band.TOP)
    bands = count_bands(band, end - min(band.TOP, 0))
    # As many programs as run at once: more would wait for a second round.
    shares = min(batch * bands * splits, max(1, load * processor_count(device) // tiles))
    multiply = Launch(
        weight_grad_kernel, (tiles, shares), scores_strides=scores_strides, grad_strides=grad_strides,
        length=length, out_length=out_length, batches=batch, bands=bands,
        BAND=band.as_argument(), SPARSE=sparse, NARROW=is_narrow(length, out_length), SPLITS=splits,
        PREFETCH=(band.BLOCK_K, block_cols, band.COL_STRIDE) == (32, 64, 1),
        BLOCK_COLS=block_cols, num_warps=1, num_stages=STAGES, **early_launch(device),
    )  # fmt: skip
    biases, terms = band.GROUPS * band.SOURCES, shares * band.ROWS
    weights = biases * band.TARGETS * band.KERNEL_ROWS * band.KERNEL_COLS
    add_up = Launch(
        sum_terms_kernel, (weights + biases,), terms=terms, WEIGHTS=weights,
        BLOCK=2048 if terms > 256 else 256, **early_launch(device),
    )  # fmt: skip
    return multiply, add_up, (weights + biases) * terms, (batch, channels, length, steps * splits)
