"""The causal softmax, with the head mixes before and after it. Scores are fp32.

A CTA owns one row of every head of a sequence, as in mix.py. It makes two passes over the row: one for the
normaliser, and one for the result. The second runs in reverse, to find most of the row still in cache. With
few rows, as in decoding, CTAs split each row, and split_stats.py makes the first pass.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.dependent_launch import pdl_launch_dependents, pdl_wait
from kcli.kernels.common.softmax import exp, softmax_finish, softmax_step
from kcli.kernels.mta.layer.bands import BAND_ARGUMENTS, Band
from kcli.kernels.mta.layer.config import softmax_config
from kcli.kernels.mta.layer.documents import is_visible
from kcli.kernels.mta.layer.mix import (
    Row,
    count_tiles,
    cta_row,
    ctas_per_row,
    load_mix,
    load_tile,
    mixed,
    row_arguments,
    store_tile,
    tile_cols,
)
from kcli.kernels.mta.layer.precision import dot_parts, split
from kcli.kernels.runtime.config import configured
from kcli.kernels.runtime.launch import Launch, cache_by_sizes, pdl_options


class Stats(NamedTuple):
    row_max: tl.tensor
    normaliser: tl.tensor


@triton.jit
def _logits(scores: tl.tensor, pre_mix: tl.tensor, row: Row, cols: tl.tensor) -> tl.tensor:
    if pre_mix is not None:
        scores = dot_parts(pre_mix, split(scores, pre_mix.dtype), None)
    return tl.where(is_visible(cols, row.first_key, row.index), scores, float("-inf"))


@triton.jit
def probs_of(scores: tl.tensor, pre_mix: tl.tensor, stats: Stats, row: Row, cols: tl.tensor) -> tl.tensor:
    return exp(_logits(scores, pre_mix, row, cols) - stats.row_max) * stats.normaliser


@triton.jit
def stats_pointers(
    stats_ptr: tl.tensor, stats_stride: tl.tensor, row: Row, first: tl.tensor, HEADS: tl.constexpr
) -> tl.tensor:
    """Pointers to each head's max. Its normaliser lies HEADS elements further on."""
    stats_ptr += row.sequence.to(tl.int64) * stats_stride + (row.index - first) * (2 * HEADS)
    return stats_ptr + tl.arange(0, row.is_head.shape[0])[:, None]


@triton.jit
def load_stats(pointers: tl.tensor, mask: tl.tensor, HEADS: tl.constexpr) -> Stats:
    return Stats(tl.load(pointers, mask, 0.0), tl.load(pointers + HEADS, mask, 0.0))


@triton.jit
def finish_stats(
    pointers: tl.tensor, row: Row, row_max: tl.tensor, row_sum: tl.tensor, HEADS: tl.constexpr
) -> Stats:
    """Stores them, too."""
    row_max = tl.where(row.first_key > row.index, 0.0, row_max)  # padding, where −inf would give NaN
    stats = Stats(row_max[:, None], softmax_finish(row_max, row_sum)[0][:, None])
    tl.store(pointers, stats.row_max, mask=row.is_head)
    tl.store(pointers + HEADS, stats.normaliser, mask=row.is_head)
    return stats


@triton.jit
def max_and_sum(
    scores_ptr: tl.tensor,
    pre_mix: tl.tensor,
    row: Row,
    BLOCK_COLS: tl.constexpr,
    STAGES: tl.constexpr,
    STORE_LOGITS: tl.constexpr,
) -> tl.tuple:
    """Of this CTA's split of the row."""
    row_max = tl.full([row.is_head.shape[0]], float("-inf"), tl.float32)
    row_sum = tl.zeros_like(row_max)
    tiles = count_tiles(row, BLOCK_COLS)
    for tile in tl.range(tl.program_id(1), tiles, tl.num_programs(1), num_stages=STAGES):
        cols = tile_cols(row, tile, BLOCK_COLS)
        logits = _logits(load_tile(scores_ptr, row, cols), pre_mix, row, cols)
        if STORE_LOGITS:
            store_tile(scores_ptr, row, cols, logits)
        _, _, row_max, row_sum = softmax_step(logits, row_max, row_sum)
    return row_max, row_sum


@triton.jit(do_not_specialize=["stats_stride", *BAND_ARGUMENTS])
def softmax_kernel(
    scores_ptr: tl.tensor,
    probs_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    pre_mix_ptr: tl.tensor,  # or None
    post_mix_ptr: tl.tensor,  # or None
    documents_ptr: tl.tensor,  # or None
    stats_stride: tl.tensor,
    origin: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr,
    HAS_STATS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    row = cta_row(documents_ptr, origin, first, end, length, HEADS, BLOCK_HEADS)
    tiles = count_tiles(row, BLOCK_COLS)
    pre_mix = None if pre_mix_ptr is None else load_mix(pre_mix_ptr, HEADS, BLOCK_HEADS)
    post_mix = None if post_mix_ptr is None else load_mix(post_mix_ptr, HEADS, BLOCK_HEADS)

    stats_ptrs = stats_pointers(stats_ptr, stats_stride, row, first, HEADS)
    if HAS_STATS:
        stats = load_stats(stats_ptrs, row.is_head, HEADS)
    else:
        row_max, row_sum = max_and_sum(scores_ptr, pre_mix, row, BLOCK_COLS, STAGES, STORE_LOGITS=False)
        stats = finish_stats(stats_ptrs, row, row_max, row_sum, HEADS)

    for tile in tl.range(tl.program_id(1), tiles, tl.num_programs(1), num_stages=STAGES):
        cols = tile_cols(row, tiles - 1 - tile, BLOCK_COLS)
        probs = probs_of(load_tile(scores_ptr, row, cols), pre_mix, stats, row, cols)
        store_tile(probs_ptr, row, cols, probs if post_mix is None else mixed(post_mix, probs))


def softmax(
    scores: Tensor,
    probs: Tensor,
    stats: Tensor,
    mixes: tuple[Tensor | None, Tensor | None],
    documents: Tensor | None,
    band: Band,
    *,
    has_stats: bool,
) -> None:
    """`stats`, the band's rows of `empty_stats`, is filled unless `has_stats`."""
    launch = _prepare(band, stats.stride(0), probs.itemsize, scores.device, has_stats)
    launch(scores, probs, stats, *mixes, documents)


def empty_stats(q: Tensor) -> Tensor:
    """Each row's max and normaliser. An LSE's rounding error would grow with the scores."""
    batch, heads, queries, _ = q.shape
    return q.new_empty((batch, queries, 2, heads), dtype=torch.float32)


@cache_by_sizes
def _prepare(band: Band, stats_stride: int, itemsize: int, device: torch.device, has_stats: bool) -> Launch:
    config = configured(softmax_config(band.heads, itemsize), device, **band.problem(itemsize))
    return Launch(
        softmax_kernel,
        (band.sequences * band.rows, ctas_per_row(band, device) if has_stats else 1),
        stats_stride=stats_stride,
        HAS_STATS=has_stats,
        **row_arguments(band, config),
        **pdl_options(device),
    )
