"""Scoring tokens for all of their node's cuts at once, so that a round of four levels reads them once.

A CTA gathers one block of tokens, and multiplies it by the node's directions.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.numerics import split_hi_lo
from kcli.kernels.common.top_k import radix_key
from kcli.kernels.runtime.launch import compiler_options
from kcli.kernels.video.layout import (
    BLOCK,
    BLOCK_TOKENS,
    Strides,
    cta_head,
    head_sizes,
    load_rows,
    strides_of,
)
from kcli.kernels.video.problem import configured_for
from kcli.kernels.video.reblock.config import ScoreConfig
from kcli.kernels.video.reblock.metric import MIN_NORM, dot_hi_lo
from kcli.kernels.video.reblock.tree import CUT_SLOTS, Spans, load_span


@triton.jit(do_not_specialize=["heads", "batch_heads", "video_len", "first_row", "max_blocks", "cuts"])
def score_kernel(
    x_ptr: tl.tensor,
    norms_ptr: tl.tensor,
    order_ptr: tl.tensor,
    table_ptr: tl.tensor,
    directions_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    strides: Strides,
    heads: tl.tensor,
    batch_heads: tl.tensor,
    video_len: tl.tensor,
    first_row: tl.tensor,
    max_blocks: tl.tensor,
    cuts: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    head, index = cta_head(batch_heads)
    node, block = index // max_blocks, index % max_blocks
    first, blocks, _ = load_span(table_ptr, first_row + node)
    if block >= blocks:
        return
    positions = (first + block) * BLOCK + tl.arange(0, BLOCK)
    ids = tl.load(order_ptr + head * video_len + positions)
    dims = tl.arange(0, BLOCK_D)
    rows = load_rows(x_ptr, strides, heads, head, ids, None, dims, HEAD_DIM)
    norms = tl.maximum(tl.load(norms_ptr + head * video_len + ids), MIN_NORM)
    slot = tl.arange(0, CUT_SLOTS)[None, :]
    directions_ptr += ((node * batch_heads + head) * cuts + slot) * BLOCK_D + dims[:, None]
    high, low = split_hi_lo(tl.load(directions_ptr, slot < cuts, 0.0), rows.dtype)
    scores_ptr += (head * cuts + slot) * (video_len // BLOCK * BLOCK) + positions[:, None]
    tl.store(scores_ptr, radix_key(dot_hi_lo(rows, high, low) / norms[:, None]), slot < cuts)


def score_tokens(
    x: Tensor, norms: Tensor, order: Tensor, table: Tensor, nodes: Spans, directions: Tensor
) -> Tensor:
    """[batch, heads, cuts, 64·B] by position in the order, as radix keys. Only the nodes are written."""
    batch, heads, video_len = order.shape
    cuts = directions.shape[2]
    scores = x.new_empty((batch, heads, cuts, video_len // BLOCK_TOKENS * BLOCK_TOKENS), dtype=torch.int32)
    score_kernel[(nodes.rows * nodes.max_blocks * batch * heads,)](
        x,
        norms,
        order,
        table,
        directions,
        scores,
        strides=strides_of(x, heads),
        heads=heads,
        batch_heads=batch * heads,
        video_len=video_len,
        first_row=nodes.first_row,
        max_blocks=nodes.max_blocks,
        cuts=cuts,
        **head_sizes(x),
        **compiler_options(configured_for(ScoreConfig(), x)),
    )
    return scores
