"""The softmax's first pass where rows are few, as in decoding: CTAs split each row, and a second kernel
combines their partials. It mixes the scores in place, so the second pass finds logits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.dependent_launch import pdl_launch_dependents, pdl_wait
from kcli.kernels.common.softmax import exp, finite_max
from kcli.kernels.mta.layer.bands import BAND_ARGUMENTS, MAX_SPLITS, Band
from kcli.kernels.mta.layer.config import softmax_config
from kcli.kernels.mta.layer.mix import cta_row, ctas_per_row, load_mix, row_arguments
from kcli.kernels.mta.layer.softmax import finish_stats, max_and_sum, stats_pointers
from kcli.kernels.runtime.config import configured, mma_side
from kcli.kernels.runtime.launch import Launch, cache_by_sizes, compiler_options, pdl_options


@triton.jit
def _partial_pointers(partials_ptr: tl.tensor, BLOCK_HEADS: tl.constexpr) -> tl.tensor:
    """To each head's max in split 0, in [rows, heads, 2, MAX_SPLITS]. The sums follow the maxima."""
    return partials_ptr + (tl.program_id(0) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)) * (2 * MAX_SPLITS)


@triton.jit(do_not_specialize=BAND_ARGUMENTS)
def partial_stats_kernel(
    scores_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    pre_mix_ptr: tl.tensor,  # or None
    documents_ptr: tl.tensor,  # or None
    origin: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    row = cta_row(documents_ptr, origin, first, end, length, HEADS, BLOCK_HEADS)
    pre_mix = None if pre_mix_ptr is None else load_mix(pre_mix_ptr, HEADS, BLOCK_HEADS)
    row_max, row_sum = max_and_sum(scores_ptr, pre_mix, row, BLOCK_COLS, STAGES, STORE_LOGITS=True)
    pointers = _partial_pointers(partials_ptr, BLOCK_HEADS) + tl.program_id(1)
    tl.store(pointers, row_max)
    tl.store(pointers + MAX_SPLITS, row_sum)


@triton.jit(do_not_specialize=["splits", "stats_stride", *BAND_ARGUMENTS])
def combine_stats_kernel(
    partials_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    documents_ptr: tl.tensor,  # or None
    splits: tl.tensor,
    stats_stride: tl.tensor,
    origin: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    every_split = tl.arange(0, MAX_SPLITS)[None, :]
    pointers = _partial_pointers(partials_ptr, BLOCK_HEADS)[:, None] + every_split
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    row = cta_row(documents_ptr, origin, first, end, length, HEADS, BLOCK_HEADS)
    maxima = tl.load(pointers, every_split < splits, float("-inf"))
    sums = tl.load(pointers + MAX_SPLITS, every_split < splits, 0.0)
    row_max = tl.max(maxima, axis=1)
    row_sum = tl.sum(sums * exp(maxima - finite_max(row_max)[:, None]), axis=1)
    finish_stats(stats_pointers(stats_ptr, stats_stride, row, first, HEADS), row, row_max, row_sum, HEADS)


def split_stats(
    scores: Tensor, stats: Tensor, pre_mix: Tensor | None, documents: Tensor | None, band: Band, itemsize: int
) -> None:
    """Fills `stats`, the band's rows of `empty_stats`."""
    partial, combine, size = _prepare(band, stats.stride(0), itemsize, scores.device)
    partial(scores, partials := stats.new_empty(size), pre_mix, documents)
    combine(partials, stats, documents)


@cache_by_sizes
def _prepare(
    band: Band, stats_stride: int, itemsize: int, device: torch.device
) -> tuple[Launch, Launch, int]:
    """The two launches, and the partials' size."""
    rows, splits, block_heads = band.sequences * band.rows, ctas_per_row(band, device), mma_side(band.heads)
    config = configured(softmax_config(band.heads, itemsize), device, **band.problem(itemsize))
    partial = Launch(
        partial_stats_kernel, (rows, splits), **row_arguments(band, config), **pdl_options(device)
    )
    combine = Launch(
        combine_stats_kernel,
        (rows,),
        splits=splits,
        stats_stride=stats_stride,
        **band.arguments,
        BLOCK_HEADS=block_heads,
        **compiler_options(),
        **pdl_options(device),
    )
    return partial, combine, rows * block_heads * 2 * MAX_SPLITS.value
