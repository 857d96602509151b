"""Sparse attention: a program owns one block of 64 queries, and folds all they see into one online softmax.

It gathers its queries, walks its route, then the tail, the context and the other blocks' summaries, and
scatters the result to where the queries came from. Programs run head by head and in block order, so those
that run together want much the same keys, and find them in L2.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from kcli.kernels.common.numerics import LOG2_E, as_mask, dot, softmax_finish, softmax_step
from kcli.kernels.runtime.arguments import INDEX_DTYPES, check_number, check_tensor
from kcli.kernels.runtime.device import COMPILER_OPTIONS, ceil_div, launch_guard
from kcli.kernels.runtime.gradients import no_backward, refuse_gradient
from kcli.kernels.runtime.operation import outside_graphs
from kcli.kernels.video.layout import BLOCK, BLOCK_TOKENS, BlockLayout, check_alike, rows_at
from kcli.kernels.video.sparse.pack import pack, plan_visits
from kcli.kernels.video.sparse.route import best_blocks, block_ids, block_means, check_density, check_layout


@triton.jit
def _in_registers(q: tl.tensor) -> tl.tensor:
    """q·I. The compiler keeps a product in registers, where it would keep a load in shared memory."""
    if q.dtype != tl.float32:
        dims = tl.arange(0, q.shape[1])
        q = tl.dot(q, (dims[:, None] == dims[None, :]).to(q.dtype)).to(q.dtype)
    return q


@triton.jit
def _fold(
    q: tl.tensor,
    keys: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    row: tl.tensor,
    scale_2: tl.tensor,
    gains: tl.tensor,  # or None
    acc: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
) -> tl.tuple:
    k = keys.load([row, 0])
    scores = dot(q, tl.trans(k), tl.zeros([BLOCK, k.shape[0]], tl.float32))
    if gains is None:
        weights, rescale, row_max, row_sum = softmax_step(scores, row_max, row_sum, True, scale_2)
    else:
        weights, rescale, row_max, row_sum = softmax_step(
            scores * scale_2 + gains[None, :], row_max, row_sum, True
        )
    return dot(weights.to(q.dtype), values.load([row, 0]), acc * rescale[:, None]), row_max, row_sum


@triton.jit(do_not_specialize=["heads", "cells", "tokens", "length"])
def sparse_kernel(
    q_ptr: tl.tensor,
    out_ptr: tl.tensor,
    perm_ptr: tl.tensor,
    keys: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    visits_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    gains_ptr: tl.tensor,
    q_strides: tl.tuple,
    out_strides: tl.tuple,
    heads: tl.tensor,
    cells: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    scale_2: tl.tensor,
    HEAD_DIM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    blocks, token_blocks = cells // BLOCK, tl.cdiv(tokens, BLOCK)
    summary_blocks = tl.cdiv(blocks, BLOCK)
    # Last block first: tail and context queries see every key, and must not be the last to start.
    head, block = tl.program_id(0) // token_blocks, token_blocks - 1 - tl.program_id(0) % token_blocks
    first_row = head * (token_blocks + summary_blocks) * BLOCK
    head = head.to(tl.int64)
    is_routed, route_row = block < blocks, head * blocks + block
    ids, exists = block_ids(perm_ptr, head, block, cells, tokens)
    q = _in_registers(tl.load(rows_at(q_ptr, q_strides, heads, head, ids, HEAD_DIM), exists, 0.0))

    acc = tl.zeros([BLOCK, HEAD_DIM], tl.float32)
    row_max = tl.full([BLOCK], float("-inf"), tl.float32)
    row_sum = tl.zeros([BLOCK], tl.float32)
    visits_ptr += route_row * length
    visits = tl.load(counts_ptr + route_row, is_routed, blocks)
    # Read a step ahead, or the compiler spends on this load the stages that should prefetch the keys.
    upcoming = tl.load(visits_ptr, is_routed & (visits > 0), 0)
    for step in range(1, visits + 1):
        row = first_row + upcoming * BLOCK
        upcoming = tl.load(visits_ptr + step, is_routed & (step < visits), step)
        for offset in tl.static_range(0, BLOCK, TILE):
            acc, row_max, row_sum = _fold(q, keys, values, row + offset, scale_2, None, acc, row_max, row_sum)

    gains_ptr += (route_row * summary_blocks - token_blocks) * BLOCK
    for start in range(blocks * BLOCK, (token_blocks + tl.where(is_routed, summary_blocks, 0)) * BLOCK, TILE):
        places = start + tl.arange(0, TILE)
        gains = tl.load(gains_ptr + places, as_mask(start >= token_blocks * BLOCK), float("-inf"))
        gains = tl.where(places < tokens, 0.0, gains)
        row = first_row + start
        acc, row_max, row_sum = _fold(q, keys, values, row, scale_2, gains, acc, row_max, row_sum)

    normaliser, _ = softmax_finish(row_max, row_sum, BASE_2=True)
    tl.store(rows_at(out_ptr, out_strides, heads, head, ids, HEAD_DIM), acc * normaliser[:, None], exists)


@outside_graphs
def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: BlockLayout,
    *,
    density: float = 0.1,
    scale: float | None = None,
    route: Tensor | None = None,
) -> Tensor:
    """Attention that is exact on each block's route, and sees every other block as one key. Not causal.

    Args:
        q, k, v: [batch, tokens, heads, D] in their original order, with D 64 or 128 and any strides.
        layout: `reblock`'s. Tail and context tokens see, and are seen by, all tokens exactly.
        density: the share of the blocks on a route. 1 gives dense attention.
        scale: 1/√D by default.
        route: [batch, heads, B, n], in place of `route_blocks`'s. Entries outside [0, B) are ignored.

    Returns [batch, tokens, heads, D], in the original order.
    """
    check_alike(q=q, k=k, v=v)
    q_perm, k_perm = check_layout(layout, q)
    check_density(density)
    batch, tokens, heads, head_dim = q.shape
    cells = q_perm.shape[2]
    scale_2 = (head_dim**-0.5 if scale is None else check_number("scale", scale)) * LOG2_E.value
    if route is not None:
        check_tensor("route", route, (batch, heads, cells // BLOCK_TOKENS, "length"), INDEX_DTYPES, q.device)

    with launch_guard("q", q):
        out = q.new_empty(q.shape)
        if batch * heads == 0:
            return out
        q_means = block_means(q, q_perm)
        if route is None:
            route = best_blocks(q_means, block_means(k, k_perm), density)
        packed = pack(k, v, k_perm, q_means.mean(2), scale_2)
        visits = plan_visits(route, packed.entropies)
        # A whole block of fp32 keys, each in two TF32 pieces, would not fit every GPU's shared memory.
        tile, stages = (16, 1) if q.dtype == torch.float32 else (BLOCK_TOKENS, 3)
        sparse_kernel[(batch * heads * ceil_div(tokens, BLOCK_TOKENS),)](
            q, out, q_perm, _in_tiles(packed.keys, tile), _in_tiles(packed.values, tile), *visits, q.stride(),
            out.stride(), heads, cells, tokens, route.shape[3], abs(scale_2), HEAD_DIM=head_dim, TILE=tile,
            num_stages=stages, **COMPILER_OPTIONS,
        )  # fmt: skip
    refuse_gradient(no_backward("sparse_attention"), (q, k, v), [out])
    return out


def _in_tiles(packed: Tensor, tile: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(packed.flatten(0, 2), [tile, packed.shape[3]])
