"""What attention reads, laid out for it: a head's keys and values block by block, and then their summaries.

A block is read about a hundred times, so one pass that makes it contiguous pays. While a program has its
block, it also folds it into one key and one value, weighted as the head's mean query would attend to it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.top_k import next_places
from kcli.kernels.runtime.device import COMPILER_OPTIONS, ceil_div
from kcli.kernels.video.layout import BLOCK, BLOCK_TOKENS, own_head, rows_at
from kcli.kernels.video.sparse.route import block_ids


class Packed(NamedTuple):
    keys: Tensor
    """[batch, heads, rows, D]: the tokens and then the B summaries, each zero-padded to whole blocks."""
    values: Tensor
    entropies: Tensor
    """fp32 [batch, heads, B], in bits."""


class Visits(NamedTuple):
    """What each query block attends to."""

    blocks: Tensor
    """int32 [batch, heads, B, n]: the distinct blocks on its route."""
    counts: Tensor
    gains: Tensor
    """fp32 [batch, heads, B, padded B]: added to a summary's logit, in base 2; −inf for a routed block."""


@triton.jit(do_not_specialize=["heads", "heads_in_all", "cells", "tokens", "rows"])
def pack_kernel(
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    perm_ptr: tl.tensor,
    mean_query_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    entropies_ptr: tl.tensor,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    heads: tl.tensor,
    heads_in_all: tl.tensor,
    cells: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    scale_2: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> None:
    head, block = own_head(heads_in_all)
    ids, exists = block_ids(perm_ptr, head, block, cells, tokens)
    k = tl.load(rows_at(k_ptr, k_strides, heads, head, ids, HEAD_DIM), exists, 0.0)
    v = tl.load(rows_at(v_ptr, v_strides, heads, head, ids, HEAD_DIM), exists, 0.0)
    k, scale_2 = tl.where(scale_2 < 0, -k, k), tl.abs(scale_2)  # the online softmax takes no negative scale
    dims = tl.arange(0, HEAD_DIM)
    packed = (head * rows + block * BLOCK + tl.arange(0, BLOCK))[:, None] * HEAD_DIM + dims[None, :]
    tl.store(keys_ptr + packed, k)
    tl.store(values_ptr + packed, v)

    blocks = cells // BLOCK
    if block < blocks:
        logits = tl.sum(k * tl.load(mean_query_ptr + head * HEAD_DIM + dims)[None, :], 1) * scale_2
        logits -= tl.max(logits)
        weights = tl.exp2(logits)
        total = tl.sum(weights)
        weights /= total
        summary = (head * rows + tl.cdiv(tokens, BLOCK) * BLOCK + block) * HEAD_DIM + dims
        tl.store(keys_ptr + summary, tl.sum(weights[:, None] * k, 0))
        tl.store(values_ptr + summary, tl.sum(weights[:, None] * v, 0))
        tl.store(entropies_ptr + head * blocks + block, tl.log2(total) - tl.sum(weights * logits))


@triton.jit(do_not_specialize=["blocks", "length"])
def visits_kernel(
    route_ptr: tl.tensor,
    entropies_ptr: tl.tensor,
    visits_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    gains_ptr: tl.tensor,
    blocks: tl.tensor,
    length: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Marks a query block's route among the gains, and lists the marks: so any route counts a block once."""
    row = tl.program_id(0).to(tl.int64)
    width = tl.cdiv(blocks, BLOCK) * BLOCK
    gains_ptr += row * width
    for first in range(0, width, TILE):
        columns = first + tl.arange(0, TILE)
        entropies = tl.load(entropies_ptr + row // blocks * blocks + columns, columns < blocks, float("-inf"))
        tl.store(gains_ptr + columns, entropies, columns < width)
    tl.debug_barrier()
    for first in range(0, length, TILE):
        places = first + tl.arange(0, TILE)
        routed = tl.load(route_ptr + row * length + places, places < length, -1)
        tl.store(gains_ptr + routed, float("-inf"), (routed >= 0) & (routed < blocks))
    tl.debug_barrier()
    taken = tl.zeros([], tl.int32)
    for first in range(0, width, TILE):
        columns = first + tl.arange(0, TILE)
        marked = (tl.load(gains_ptr + columns, columns < width, 0.0) == float("-inf")) & (columns < blocks)
        before, taken = next_places(marked, taken)
        tl.store(visits_ptr + row * length + before, columns, marked)
    tl.store(counts_ptr + row, taken)


def pack(k: Tensor, v: Tensor, perm: Tensor, mean_query: Tensor, scale_2: float) -> Packed:
    batch, tokens, heads, head_dim = k.shape
    cells = perm.shape[2]
    blocks, token_blocks = cells // BLOCK_TOKENS, ceil_div(tokens, BLOCK_TOKENS)
    rows = (token_blocks + ceil_div(blocks, BLOCK_TOKENS)) * BLOCK_TOKENS
    both = k.new_empty((2, batch, heads, rows, head_dim))
    both[:, :, :, -BLOCK_TOKENS:].zero_()
    packed = Packed(both[0], both[1], k.new_empty((batch, heads, blocks), dtype=torch.float32))
    pack_kernel[(batch * heads * token_blocks,)](
        k, v, perm, mean_query, *packed, k.stride(), v.stride(), heads, batch * heads, cells, tokens, rows,
        scale_2, HEAD_DIM=head_dim, **COMPILER_OPTIONS,
    )  # fmt: skip
    return packed


def plan_visits(route: Tensor, entropies: Tensor) -> Visits:
    batch, heads, blocks, length = route.shape
    visits = Visits(
        route.new_empty(route.shape, dtype=torch.int32),
        route.new_empty((batch, heads, blocks), dtype=torch.int32),
        entropies.new_empty((batch, heads, blocks, ceil_div(blocks, BLOCK_TOKENS) * BLOCK_TOKENS)),
    )
    visits_kernel[(batch * heads * blocks,)](
        route.contiguous(), entropies, *visits, blocks, length, TILE=256, num_warps=1, **COMPILER_OPTIONS
    )
    return visits
