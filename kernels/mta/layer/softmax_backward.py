"""The backward pass of softmax.py, with the gradients of the mixes next to it.

A CTA owns one row of every head, and makes two passes over it: one for the mean gradient, and one, in
reverse, for the result.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.dependent_launch import pdl_launch_dependents, pdl_wait
from kcli.kernels.mta.layer.bands import BAND_ARGUMENTS, Band
from kcli.kernels.mta.layer.config import softmax_backward_config
from kcli.kernels.mta.layer.mix import (
    add_mix_grad,
    count_tiles,
    cta_row,
    empty_mix_grad,
    load_mix,
    load_tile,
    mix_grad_splits,
    mixed,
    row_arguments,
    store_mix_grad,
    store_tile,
    tile_cols,
)
from kcli.kernels.mta.layer.precision import bf16_parts
from kcli.kernels.mta.layer.softmax import load_stats, probs_of, stats_pointers
from kcli.kernels.runtime.compat import INTERPRETING
from kcli.kernels.runtime.config import configured
from kcli.kernels.runtime.launch import Launch, cache_by_sizes, pdl_options

_INTERPRETING = tl.constexpr(INTERPRETING)  # which gets bf16 wrong


@triton.jit(do_not_specialize=["stats_stride", *BAND_ARGUMENTS])
def softmax_backward_kernel(
    scores_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    probs_ptr: tl.tensor,  # each of these six may be None
    pre_mix_ptr: tl.tensor,
    post_mix_ptr: tl.tensor,
    pre_partials_ptr: tl.tensor,
    post_partials_ptr: tl.tensor,
    documents_ptr: tl.tensor,
    stats_stride: tl.tensor,
    origin: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    STAGES: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = grad_ptr.dtype.element_ty
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    row = cta_row(documents_ptr, origin, first, end, length, HEADS, BLOCK_HEADS)
    tiles = count_tiles(row, BLOCK_COLS)
    stats = load_stats(stats_pointers(stats_ptr, stats_stride, row, first, HEADS), row.is_head, HEADS)
    pre_mix = None if pre_mix_ptr is None else load_mix(pre_mix_ptr, HEADS, BLOCK_HEADS)
    post_mix = None if post_mix_ptr is None else load_mix(post_mix_ptr, HEADS, BLOCK_HEADS)

    mean = tl.zeros([BLOCK_HEADS, 1], tl.float32)
    post_mix_grad = empty_mix_grad(BLOCK_HEADS, SPLITS)
    for tile in tl.range(tiles, num_stages=STAGES):
        cols = tile_cols(row, tile, BLOCK_COLS)
        probs = probs_of(load_tile(scores_ptr, row, cols), pre_mix, stats, row, cols)
        grad = load_tile(grad_ptr, row, cols)
        mean += tl.sum(probs * _probs_grad(grad, post_mix), axis=1, keep_dims=True)
        if post_partials_ptr is not None:
            post_mix_grad = add_mix_grad(post_mix_grad, grad, probs.to(DTYPE))
    if post_partials_ptr is not None:
        store_mix_grad(post_partials_ptr, post_mix_grad, HEADS)

    pre_mix_grad = empty_mix_grad(BLOCK_HEADS, SPLITS)
    # A row of the gradient sums to 0, so any constant may be taken from the scores: best their common offset.
    centres = load_tile(scores_ptr, row, (row.first_key + row.index) // 2 + tl.zeros([1, 1], tl.int32))
    for tile in tl.range(tiles, num_stages=STAGES):
        cols = tile_cols(row, tiles - 1 - tile, BLOCK_COLS)
        scores = load_tile(scores_ptr, row, cols)
        probs = probs_of(scores, pre_mix, stats, row, cols)
        grad = probs * (_probs_grad(load_tile(grad_ptr, row, cols), post_mix) - mean)
        if pre_partials_ptr is not None:
            pre_mix_grad = _add_pre_mix_grad(pre_mix_grad, grad, scores - centres, DTYPE)
        store_tile(grad_ptr, row, cols, grad if pre_mix is None else mixed(tl.trans(pre_mix), grad))
        if probs_ptr is not None:
            store_tile(probs_ptr, row, cols, probs if post_mix is None else mixed(post_mix, probs))
    if pre_partials_ptr is not None:
        store_mix_grad(pre_partials_ptr, pre_mix_grad, HEADS)


@triton.jit
def _add_pre_mix_grad(total: tl.tensor, grad: tl.tensor, scores: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Its terms largely cancel, so beside 16-bit inputs both operands keep 16 bits of their own."""
    if tl.float32 == DTYPE or _INTERPRETING:
        total = add_mix_grad(total, grad, scores)
    else:
        grad_low, grad_high = bf16_parts(grad, 2)
        scores_low, scores_high = bf16_parts(scores, 2)
        total = add_mix_grad(add_mix_grad(total, grad_low, scores_high), grad_high, scores_low)
        total = add_mix_grad(total, grad_high, scores_high)
    return total


@triton.jit
def _probs_grad(grad: tl.tensor, post_mix: tl.tensor) -> tl.tensor:
    return grad.to(tl.float32) if post_mix is None else mixed(tl.trans(post_mix), grad)


def softmax_backward(
    scores: Tensor,
    grad: Tensor,
    stats: Tensor,
    probs: Tensor | None,
    mixes: tuple[Tensor | None, Tensor | None],
    partials: tuple[Tensor | None, Tensor | None],
    documents: Tensor | None,
    band: Band,
) -> None:
    """Turns `grad` into the scores' gradient, and fills `probs` as `softmax` does."""
    launch = _prepare(band, stats.stride(0), mixes[1] is not None, grad.itemsize, grad.device)
    launch(scores, grad, stats, probs, *mixes, *partials, documents)


@cache_by_sizes
def _prepare(
    band: Band, stats_stride: int, has_post_mix: bool, itemsize: int, device: torch.device
) -> Launch:
    config = softmax_backward_config(band.heads, itemsize, has_post_mix)
    config = configured(config, device, **band.problem(itemsize), post_mix=has_post_mix)
    return Launch(
        softmax_backward_kernel,
        (band.sequences * band.rows,),
        stats_stride=stats_stride,
        **row_arguments(band, config),
        SPLITS=mix_grad_splits(band.heads, config),
        **pdl_options(device),
    )
