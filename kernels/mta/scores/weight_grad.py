"""The backward's first pass: gradients of the weight and the bias, and each row's mean gradient.

The gradient of the transposed Toeplitz matrix is probs[m, col] · grad_out[k, col + tap · dilation − left]ᵀ, a
GEMM that reduces over columns. A CTA is one warp. It owns one tile of that gradient, and accumulates it over
some row blocks, each up to the diagonal. It stores the entries that hold a weight as partials, and a second
kernel sums those. No atomics are used, so the result is deterministic.

The softmax's backward needs each row's Σ probs · grad_probs. That is the same GEMM, times the Toeplitz matrix
and summed over k and taps. So it is almost free, and the probabilities' gradient is never stored. Sparsemax
averages evenly over the support instead, which needs a launch of its own.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.dependent_launch import pdl_launch_dependents, pdl_wait
from kcli.kernels.common.numerics import dot
from kcli.kernels.mta.partials import prepare_sum
from kcli.kernels.mta.scores.config import GemmConfig, weight_grad_config
from kcli.kernels.mta.scores.fragments import VECTOR, as_rows_by_cols, reduced_cols
from kcli.kernels.mta.scores.tiles import (
    Matrix,
    Strides,
    is_unaligned,
    load_probs,
    load_shifted,
    load_stats,
    open_rows,
    prefetch,
)
from kcli.kernels.mta.scores.toeplitz import (
    Gemm,
    count_row_blocks,
    gemm_problem,
    load_toeplitz,
    row_range,
    sources_of,
    targets_of,
    toeplitz_at,
    weight_index,
)
from kcli.kernels.runtime.compat import as_constants
from kcli.kernels.runtime.config import configured
from kcli.kernels.runtime.device import sm_count
from kcli.kernels.runtime.launch import Launch, compiler_options, pdl_options


@triton.jit(do_not_specialize=["batches", "row_blocks"])
def weight_grad_kernel(
    scores_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    toeplitz_ptr: tl.tensor,
    partials_ptr: tl.tensor,  # [every weight and then every bias, CTAs, ROWS]; or None
    means_ptr: tl.tensor,  # [B, C_in, L, steps · SPLITS]; or None
    scores_strides: Strides,
    grad_strides: Strides,
    length: tl.tensor,
    out_length: tl.tensor,
    batches: tl.tensor,
    row_blocks: tl.tensor,
    GEMM: tl.constexpr,
    SPARSE: tl.constexpr,
    UNALIGNED: tl.constexpr,
    PREFETCH: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    STEPS: tl.constexpr = GEMM.K_TILES * GEMM.PASSES
    DTYPE: tl.constexpr = toeplitz_ptr.dtype.element_ty
    step = tl.program_id(0) % STEPS
    m_tile = tl.program_id(0) // STEPS % GEMM.M_TILES
    group = tl.program_id(0) // (STEPS * GEMM.M_TILES)
    cta, ctas = tl.program_id(1), tl.num_programs(1)
    first_m, first_k = m_tile * GEMM.BLOCK_M, step // GEMM.PASSES * GEMM.BLOCK_K
    first_tap = step % GEMM.PASSES * GEMM.TAPS
    m, k = first_m + tl.arange(0, GEMM.BLOCK_M)[:, None], first_k + tl.arange(0, GEMM.BLOCK_K)[None, :]
    slot_m, cols = reduced_cols(GEMM.BLOCK_M, BLOCK_COLS)
    slot_k, grad_cols = reduced_cols(GEMM.BLOCK_K, BLOCK_COLS)
    grad_cols += step % GEMM.PASSES * (VECTOR * GEMM.COL_DILATION)
    all_scores = Matrix(scores_ptr, scores_strides, length)
    all_grads = Matrix(grad_ptr, grad_strides, out_length)

    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    zeros = tl.zeros([GEMM.BLOCK_M, GEMM.BLOCK_K], tl.float32)
    totals: tl.tuple = ()
    for _ in tl.static_range(GEMM.TAPS):
        totals = totals + (zeros,)
    # An MMA with ones sums over the columns without shuffles.
    ones = tl.full([16, BLOCK_COLS], 1.0, DTYPE)
    bias_sums = tl.zeros([16, GEMM.BLOCK_K], tl.float32)
    for item in range(cta, row_blocks * batches * SPLITS, ctas):
        split, batch = item % SPLITS, item // SPLITS % batches
        first_row, last_row = row_range(row_blocks - 1 - item // SPLITS // batches, GEMM)  # the longest first
        # The bias also reaches outputs that read only padding, so a tile may lie outside the scores.
        first_row, last_row = first_row + min(GEMM.TOP, 0), last_row + min(GEMM.TOP, 0)
        last_col = tl.maximum(
            last_row, (last_row - GEMM.TOP) // GEMM.ROW_STRIDE * GEMM.COL_STRIDE + GEMM.LEFT
        )
        channels, rows = targets_of(first_m + slot_m, group, first_row, GEMM)
        scores = open_rows(all_scores, batch, channels, rows)
        stats = load_stats(stats_ptr, batch * (GEMM.GROUPS * GEMM.TARGETS) + channels, scores, SPARSE)
        channels, rows = sources_of(first_k + slot_k, group, first_row, GEMM)
        grad = open_rows(all_grads, batch, channels, rows, GEMM.ROW_STRIDE)

        lane = tl.arange(0, 32)[:, None]  # a row for each thread to prefetch
        channels, rows = targets_of(first_m + lane, group, first_row, GEMM)
        next_scores = open_rows(all_scores, batch, channels, rows)
        channels, rows = sources_of(first_k + lane, group, first_row, GEMM)
        next_grad = open_rows(all_grads, batch, channels, rows, GEMM.ROW_STRIDE)

        sums: tl.tuple = ()
        for _ in tl.static_range(GEMM.TAPS):
            sums = sums + (zeros,)
        for tile in range(min(GEMM.LEFT, 0) // BLOCK_COLS + split, last_col // BLOCK_COLS + 1, SPLITS):
            if PREFETCH:
                prefetch(next_scores, (tile + SPLITS) * BLOCK_COLS)
                prefetch(next_grad, (tile + SPLITS) * BLOCK_COLS)
            probs = load_probs(scores, cols + tile * BLOCK_COLS, stats, UNALIGNED)
            if SPARSE and means_ptr is not None:
                probs = (probs > 0).to(tl.float32)
            probs = as_rows_by_cols(probs, BLOCK_COLS).to(DTYPE)
            shifted = load_shifted(grad, grad_cols + tile * BLOCK_COLS, (), GEMM, UNALIGNED)
            updated: tl.tuple = ()
            for tap in tl.static_range(GEMM.TAPS):
                grads = tl.trans(as_rows_by_cols(shifted[tap], BLOCK_COLS)).to(DTYPE)
                updated = updated + (dot(probs, grads, sums[tap]),)
                if tap == 0 and partials_ptr is not None:
                    bias_sums = dot(ones, grads, bias_sums)
            sums = updated

        if means_ptr is not None:
            weighted = zeros
            for tap in tl.static_range(GEMM.TAPS):
                toeplitz = load_toeplitz(toeplitz_at(toeplitz_ptr, group, m_tile, step, tap, GEMM), GEMM)
                # A NaN in a row outside the window would survive the Toeplitz matrix's zeros.
                weighted += tl.where(toeplitz == 0, 0.0, sums[tap]) * toeplitz.to(tl.float32)
            channels_m, rows_m = targets_of(m, group, first_row, GEMM)
            row = (batch * (GEMM.GROUPS * GEMM.TARGETS) + channels_m).to(tl.int64) * length + rows_m
            tl.store(
                means_ptr + (row * STEPS + step) * SPLITS + split,
                tl.sum(weighted, axis=1, keep_dims=True),
                mask=(rows_m >= 0) & (rows_m < length),
            )
        added: tl.tuple = ()
        for tap in tl.static_range(GEMM.TAPS):
            added = added + (totals[tap] + sums[tap],)
        totals = added

    if partials_ptr is not None:
        for tap in tl.static_range(GEMM.TAPS):
            index, is_weight = weight_index(m, k, first_tap + tap, group, GEMM)
            partial = (index.to(tl.int64) * ctas + cta) * GEMM.ROWS + m // GEMM.TARGETS
            tl.store(partials_ptr + partial, totals[tap], mask=is_weight)
        if m_tile == 0 and first_tap == 0:
            WEIGHTS: tl.constexpr = (
                GEMM.GROUPS * GEMM.TARGETS * GEMM.SOURCES * GEMM.KERNEL_ROWS * GEMM.KERNEL_COLS
            )
            bias = WEIGHTS + group * GEMM.SOURCES + k % GEMM.SOURCES
            bias_partial = (bias.to(tl.int64) * ctas + cta) * GEMM.ROWS + k // GEMM.SOURCES
            bias_sum = tl.sum(bias_sums, axis=0, keep_dims=True) / 16
            tl.store(partials_ptr + bias_partial, bias_sum, mask=k < GEMM.ROWS * GEMM.SOURCES)


class WeightGrad(NamedTuple):
    multiply: Launch
    add_up: Launch
    partials_size: int
    means_shape: tuple[int, ...]  # its last axis sums to each row's mean


def prepare_weight_grad(scores: Tensor, grad_out: Tensor, gemm: Gemm, sparse: bool) -> WeightGrad:
    (batch, channels, length, _), out_length, device = scores.shape, grad_out.shape[3], scores.device
    steps = gemm.K_TILES * gemm.PASSES
    config = weight_grad_config(
        GemmConfig(gemm.BLOCK_M, gemm.BLOCK_K), gemm.TAPS, steps, length, scores.itemsize
    )
    unaligned = is_unaligned(length, out_length)
    problem = gemm_problem(gemm, out_length, scores.itemsize) | {"unaligned": unaligned, "sparse": sparse}
    config = configured(config, device, **problem)
    block_cols, splits = config.block_cols, config.splits
    tiles = gemm.GROUPS * gemm.M_TILES * steps
    end = max(length, (out_length - 1) * gemm.ROW_STRIDE + 1 + gemm.TOP)
    row_blocks = count_row_blocks(gemm, end - min(gemm.TOP, 0))
    ctas = min(batch * row_blocks * splits, max(1, config.ctas_per_sm * sm_count(device) // tiles))
    multiply = Launch(
        weight_grad_kernel,
        (tiles, ctas),
        scores_strides=Strides(*scores.stride()),
        grad_strides=Strides(*grad_out.stride()),
        length=length,
        out_length=out_length,
        batches=batch,
        row_blocks=row_blocks,
        GEMM=as_constants(gemm),
        SPARSE=sparse,
        UNALIGNED=unaligned,
        SPLITS=splits,
        PREFETCH=(gemm.BLOCK_K, block_cols, gemm.COL_STRIDE) == (32, 64, 1),
        BLOCK_COLS=block_cols,
        num_warps=1,
        **compiler_options(config),
        **pdl_options(device),
    )
    biases, partials = gemm.GROUPS * gemm.SOURCES, ctas * gemm.ROWS
    weights = biases * gemm.TARGETS * gemm.KERNEL_ROWS * gemm.KERNEL_COLS
    add_up = prepare_sum(partials, weights, biases, True, device)
    return WeightGrad(
        multiply, add_up, (weights + biases) * partials, (batch, channels, length, steps * splits)
    )
