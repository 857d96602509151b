"""The directions of a node's cuts, from its 32 landmarks.

A CTA owns one node of one head. Every direction is a linear combination of the landmarks. So after one MMA
for their Gram matrix, it works on 32 × 32 numbers, whatever D is. It stores each direction times M: a token's
score is then its dot product with that, over its norm.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.numerics import dot
from kcli.kernels.runtime.launch import compiler_options
from kcli.kernels.video.layout import BLOCK, Strides, block_d, cta_head, head_sizes, load_rows, strides_of
from kcli.kernels.video.problem import configured_for
from kcli.kernels.video.reblock.config import DirectionsConfig
from kcli.kernels.video.reblock.metric import MIN_NORM, Metric, dot_hi_lo, hi_lo_at
from kcli.kernels.video.reblock.tree import CUT_SLOTS, Round, load_span

LANDMARKS = tl.constexpr(32)


@triton.jit
def _times(matrix: tl.tensor, vector: tl.tensor) -> tl.tensor:
    return tl.sum(matrix * vector[None, :], 1)


@triton.jit
def _unit_sum(cosines: tl.tensor, lengths: tl.tensor) -> tl.tensor:
    """The coefficients of Σ lengths · unit landmarks, scaled to unit length."""
    return lengths / tl.maximum(tl.sqrt(tl.abs(tl.sum(_times(cosines, lengths) * lengths))), MIN_NORM)


@triton.jit
def _solve_cut(cosines: tl.tensor, norms: tl.tensor, weights: tl.tensor) -> tl.tuple:
    """Two steps of balanced 2-means. Returns the direction's coefficients, and the weights that go left."""
    index = tl.arange(0, LANDMARKS)
    row, column = index[:, None], index[None, :]
    left_tokens = (tl.sum(weights) // BLOCK + 1) // 2 * BLOCK
    pairs = tl.where((row < column) & (weights[:, None] > 0) & (weights[None, :] > 0), cosines, 2.0)
    pair = tl.min(tl.where(pairs == tl.min(pairs), row * LANDMARKS + column, LANDMARKS * LANDMARKS))
    coefficients = (index == pair % LANDMARKS).to(tl.float32) - (index == pair // LANDMARKS).to(tl.float32)
    left = weights
    for _ in range(2):
        along = _times(cosines, coefficients)
        ahead = (along[None, :] < along[:, None]) | ((along[None, :] == along[:, None]) & (column < row))
        room = left_tokens - tl.sum(tl.where(ahead, weights[None, :], 0), 1)
        left = tl.minimum(tl.maximum(room, 0), weights)
        coefficients = _unit_sum(cosines, (weights - left) * norms) - _unit_sum(cosines, left * norms)
    return coefficients, left


@triton.jit(do_not_specialize=["heads", "batch_heads", "video_len", "first_row", "cuts"])
def directions_kernel(
    x_ptr: tl.tensor,
    hi_lo_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    order_ptr: tl.tensor,
    table_ptr: tl.tensor,
    directions_ptr: tl.tensor,
    strides: Strides,
    heads: tl.tensor,
    batch_heads: tl.tensor,
    video_len: tl.tensor,
    first_row: tl.tensor,
    cuts: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    CHUNK_D: tl.constexpr,
) -> None:
    head, node = cta_head(batch_heads)
    first, blocks, last_cut = load_span(table_ptr, first_row + node)
    index, weight = tl.arange(0, LANDMARKS), blocks * (BLOCK // LANDMARKS)
    ids = tl.load(order_ptr + head * video_len + first * BLOCK + index * weight + weight // 2)
    dims = tl.arange(0, BLOCK_D)
    if tl.load(scale_ptr + head) == 0:
        transformed = load_rows(x_ptr, strides, heads, head, ids, None, dims, HEAD_DIM).to(tl.float32)
    else:
        transformed = tl.zeros([LANDMARKS, BLOCK_D], tl.float32)
        for dim in range(0, BLOCK_D, CHUNK_D):
            some_dims = dim + tl.arange(0, CHUNK_D)
            chunk = load_rows(x_ptr, strides, heads, head, ids, None, some_dims, HEAD_DIM)
            high_ptr, low_ptr = hi_lo_at(hi_lo_ptr, head, some_dims, BLOCK_D)
            transformed = dot_hi_lo(chunk, tl.load(high_ptr), tl.load(low_ptr), transformed)

    landmarks = load_rows(x_ptr, strides, heads, head, ids, None, dims, HEAD_DIM).to(tl.float32)
    products = dot(transformed, tl.trans(landmarks), tl.zeros([LANDMARKS, LANDMARKS], tl.float32))
    products = (products + tl.trans(products)) * 0.5  # rounding must not break a tie between equal pairs
    squares = tl.sum(tl.where(index[:, None] == index[None, :], products, 0.0), 1)
    norms = tl.maximum(tl.sqrt(tl.abs(squares)), MIN_NORM)
    cosines = products / (norms[:, None] * norms[None, :])

    slot = 1 + tl.arange(0, CUT_SLOTS)[:, None]
    inherited = tl.zeros([CUT_SLOTS, LANDMARKS], tl.int32) + weight
    all_coefficients = tl.zeros([CUT_SLOTS, LANDMARKS], tl.float32)
    for cut in range(1, last_cut + 1):
        weights = tl.sum(tl.where(slot == cut, inherited, 0), 0)
        coefficients, left = _solve_cut(cosines, norms, weights)
        all_coefficients = tl.where(slot == cut, (coefficients / norms)[None, :], all_coefficients)
        inherited = tl.where(slot == 2 * cut, left[None, :], inherited)
        inherited = tl.where(slot == 2 * cut + 1, (weights - left)[None, :], inherited)

    directions = dot(all_coefficients, transformed, tl.zeros([CUT_SLOTS, BLOCK_D], tl.float32))
    # A direction's length does not matter. Scaled to a max of 1, it is within fp16's range.
    directions /= tl.maximum(tl.max(tl.abs(directions), 1), 1e-30)[:, None]
    directions_ptr += (tl.program_id(0).to(tl.int64) * cuts + slot - 1) * BLOCK_D + dims[None, :]
    tl.store(directions_ptr, directions, slot <= cuts)


def find_directions(x: Tensor, metric: Metric, order: Tensor, table: Tensor, round_: Round) -> Tensor:
    """fp32 [nodes, batch · heads, cuts, padded D]."""
    batch, heads, video_len = order.shape
    cuts = (1 << len(round_.levels)) - 1
    directions = x.new_empty((round_.nodes.rows, batch * heads, cuts, block_d(x)), dtype=torch.float32)
    config = configured_for(DirectionsConfig(), x)
    directions_kernel[(round_.nodes.rows * batch * heads,)](
        x,
        *metric,
        order,
        table,
        directions,
        strides=strides_of(x, heads),
        heads=heads,
        batch_heads=batch * heads,
        video_len=video_len,
        first_row=round_.nodes.first_row,
        cuts=cuts,
        **head_sizes(x),
        CHUNK_D=config.block_dim,
        **compiler_options(config),
    )
    return directions
