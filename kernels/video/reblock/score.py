"""Scoring tokens for all of their node's cuts at once, so that a round of four levels reads them once.

A program gathers one block, and multiplies them by the node's directions.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.top_k import as_key
from kcli.kernels.runtime.device import COMPILER_OPTIONS
from kcli.kernels.video.layout import BLOCK, BLOCK_TOKENS, own_head, rows_at
from kcli.kernels.video.reblock.metric import SHORTEST, in_two, times_pieces
from kcli.kernels.video.reblock.tree import CUT_SLOTS, Spans, load_span


@triton.jit(do_not_specialize=["heads", "heads_in_all", "cells", "first_row", "most_blocks", "cuts"])
def score_kernel(
    x_ptr: tl.tensor,
    norms_ptr: tl.tensor,
    order_ptr: tl.tensor,
    table_ptr: tl.tensor,
    directions_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    strides: tl.tuple,
    heads: tl.tensor,
    heads_in_all: tl.tensor,
    cells: tl.tensor,
    first_row: tl.tensor,
    most_blocks: tl.tensor,
    cuts: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> None:
    head, program = own_head(heads_in_all)
    node, block = program // most_blocks, program % most_blocks
    first, blocks, _ = load_span(table_ptr, first_row + node)
    if block >= blocks:
        return
    places = (first + block) * BLOCK + tl.arange(0, BLOCK)
    ids = tl.load(order_ptr + head * cells + places)
    rows = tl.load(rows_at(x_ptr, strides, heads, head, ids, HEAD_DIM))
    norms = tl.maximum(tl.load(norms_ptr + head * cells + ids), SHORTEST)
    slot = tl.arange(0, CUT_SLOTS)[None, :]
    dims = tl.arange(0, HEAD_DIM)
    directions_ptr += ((node * heads_in_all + head) * cuts + slot) * HEAD_DIM + dims[:, None]
    high, low = in_two(tl.load(directions_ptr, slot < cuts, 0.0), rows.dtype)
    scores_ptr += (head * cuts + slot) * (cells // BLOCK * BLOCK) + places[:, None]
    tl.store(scores_ptr, as_key(times_pieces(rows, high, low) / norms[:, None]), slot < cuts)


def score_tokens(
    x: Tensor, norms: Tensor, order: Tensor, table: Tensor, nodes: Spans, directions: Tensor
) -> Tensor:
    """[batch, heads, cuts, 64·B] by place in the order, as keys for selection. Only the nodes are written."""
    batch, heads, cells = order.shape
    cuts, head_dim = directions.shape[2:]
    scores = x.new_empty((batch, heads, cuts, cells // BLOCK_TOKENS * BLOCK_TOKENS), dtype=torch.int32)
    score_kernel[(nodes.rows * nodes.most_blocks * batch * heads,)](
        x, norms, order, table, directions, scores, x.stride(), heads, batch * heads, cells, nodes.first_row,
        nodes.most_blocks, cuts, HEAD_DIM=head_dim, **COMPILER_OPTIONS,
    )  # fmt: skip
    return scores
