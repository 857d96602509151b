"""The directions of a node's cuts, from its 32 landmarks.

A program owns one node of one head. Every direction is a mixture of the landmarks, so after one product for
their cosines it works on 32 × 32 numbers, and never on D. It stores each direction times M: a token's score
is then its plain product with that, over its norm.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.numerics import dot
from kcli.kernels.runtime.device import COMPILER_OPTIONS
from kcli.kernels.video.layout import BLOCK, own_head, rows_at
from kcli.kernels.video.reblock.metric import SHORTEST, Metric, pieces_at, times_pieces
from kcli.kernels.video.reblock.tree import CUT_SLOTS, Round, load_span

LANDMARKS = tl.constexpr(32)


@triton.jit
def _times(matrix: tl.tensor, vector: tl.tensor) -> tl.tensor:
    return tl.sum(matrix * vector[None, :], 1)


@triton.jit
def _unit_sum(cosines: tl.tensor, lengths: tl.tensor) -> tl.tensor:
    """The mixture of unit landmarks that is their sum at these lengths, normalised."""
    return lengths / tl.maximum(tl.sqrt(tl.abs(tl.sum(_times(cosines, lengths) * lengths))), SHORTEST)


@triton.jit
def _solve_cut(cosines: tl.tensor, norms: tl.tensor, weights: tl.tensor) -> tl.tuple:
    """The direction, as a mixture of unit landmarks, and the weights that go left."""
    index = tl.arange(0, LANDMARKS)
    row, column = index[:, None], index[None, :]
    left_tokens = (tl.sum(weights) // BLOCK + 1) // 2 * BLOCK
    pairs = tl.where((row < column) & (weights[:, None] > 0) & (weights[None, :] > 0), cosines, 2.0)
    pair = tl.min(tl.where(pairs == tl.min(pairs), row * LANDMARKS + column, LANDMARKS * LANDMARKS))
    mixture = (index == pair % LANDMARKS).to(tl.float32) - (index == pair // LANDMARKS).to(tl.float32)
    left = weights
    for _ in range(2):
        along = _times(cosines, mixture)
        ahead = (along[None, :] < along[:, None]) | ((along[None, :] == along[:, None]) & (column < row))
        room = left_tokens - tl.sum(tl.where(ahead, weights[None, :], 0), 1)
        left = tl.minimum(tl.maximum(room, 0), weights)
        mixture = _unit_sum(cosines, (weights - left) * norms) - _unit_sum(cosines, left * norms)
    return mixture, left


@triton.jit(do_not_specialize=["heads", "heads_in_all", "cells", "first_row", "cuts"])
def directions_kernel(
    x_ptr: tl.tensor,
    pieces_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    order_ptr: tl.tensor,
    table_ptr: tl.tensor,
    directions_ptr: tl.tensor,
    strides: tl.tuple,
    heads: tl.tensor,
    heads_in_all: tl.tensor,
    cells: tl.tensor,
    first_row: tl.tensor,
    cuts: tl.tensor,
    HEAD_DIM: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    head, node = own_head(heads_in_all)
    first, blocks, last_cut = load_span(table_ptr, first_row + node)
    index, weight = tl.arange(0, LANDMARKS), blocks * (BLOCK // LANDMARKS)
    ids = tl.load(order_ptr + head * cells + first * BLOCK + index * weight + weight // 2)
    if tl.load(scale_ptr + head) == 0:
        images = tl.load(rows_at(x_ptr, strides, heads, head, ids, HEAD_DIM)).to(tl.float32)
    else:
        images = tl.zeros([LANDMARKS, HEAD_DIM], tl.float32)
        for dim in range(0, HEAD_DIM, CHUNK):  # in chunks, so that many programs fit on a processor
            chunk = tl.load(
                rows_at(x_ptr + tl.cast(dim, tl.int64) * strides[3], strides, heads, head, ids, CHUNK)
            )
            high_ptr, low_ptr = pieces_at(pieces_ptr, head, dim + tl.arange(0, CHUNK), HEAD_DIM)
            images = times_pieces(chunk, tl.load(high_ptr), tl.load(low_ptr), images)

    landmarks = tl.load(rows_at(x_ptr, strides, heads, head, ids, HEAD_DIM)).to(tl.float32)
    products = dot(images, tl.trans(landmarks), tl.zeros([LANDMARKS, LANDMARKS], tl.float32))
    products = (products + tl.trans(products)) * 0.5  # rounding must not break a tie between equal pairs
    squares = tl.sum(tl.where(index[:, None] == index[None, :], products, 0.0), 1)
    norms = tl.maximum(tl.sqrt(tl.abs(squares)), SHORTEST)
    cosines = products / (norms[:, None] * norms[None, :])

    slot = 1 + tl.arange(0, CUT_SLOTS)[:, None]
    inherited = tl.zeros([CUT_SLOTS, LANDMARKS], tl.int32) + weight
    mixtures = tl.zeros([CUT_SLOTS, LANDMARKS], tl.float32)
    for cut in range(1, last_cut + 1):
        weights = tl.sum(tl.where(slot == cut, inherited, 0), 0)
        mixture, left = _solve_cut(cosines, norms, weights)
        mixtures = tl.where(slot == cut, (mixture / norms)[None, :], mixtures)
        inherited = tl.where(slot == 2 * cut, left[None, :], inherited)
        inherited = tl.where(slot == 2 * cut + 1, (weights - left)[None, :], inherited)

    directions = dot(mixtures, images, tl.zeros([CUT_SLOTS, HEAD_DIM], tl.float32))
    # Only a direction's sense matters, and at this size fp16 holds it.
    directions /= tl.maximum(tl.max(tl.abs(directions), 1), 1e-30)[:, None]
    dims = tl.arange(0, HEAD_DIM)
    directions_ptr += (tl.program_id(0).to(tl.int64) * cuts + slot - 1) * HEAD_DIM + dims[None, :]
    tl.store(directions_ptr, directions, slot <= cuts)


def find_directions(x: Tensor, metric: Metric, order: Tensor, table: Tensor, round_: Round) -> Tensor:
    """fp32 [nodes, batch · heads, cuts, D]."""
    batch, heads, cells = order.shape
    cuts, head_dim = (1 << len(round_.levels)) - 1, x.shape[3]
    directions = x.new_empty((round_.nodes.rows, batch * heads, cuts, head_dim), dtype=torch.float32)
    directions_kernel[(round_.nodes.rows * batch * heads,)](
        x, *metric, order, table, directions, x.stride(), heads, batch * heads, cells, round_.nodes.first_row,
        cuts, HEAD_DIM=head_dim, CHUNK=32, num_warps=2, num_stages=2, **COMPILER_OPTIONS,
    )  # fmt: skip
    return directions
