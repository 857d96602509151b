"""K and V in block order, for TMA loads: a head's blocks, and then a summary key and value for each block.

A block is read about a hundred times, so one pass that makes it contiguous pays. The same CTA computes the
summary: the block's keys and values, weighted as the head's mean query would attend to them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.runtime.integers import ceil_div
from kcli.kernels.runtime.launch import compiler_options
from kcli.kernels.video.layout import BLOCK, BLOCK_TOKENS, Strides, cta_head, rows_at
from kcli.kernels.video.problem import configured_for
from kcli.kernels.video.sparse.config import PackConfig
from kcli.kernels.video.sparse.route import block_ids


class Packed(NamedTuple):
    keys: Tensor
    """[batch, heads, rows, D]: the tokens and then the B summaries, each zero-padded to whole blocks."""
    values: Tensor
    entropies: Tensor
    """fp32 [batch, heads, B], in bits."""


@triton.jit(do_not_specialize=["heads", "batch_heads", "video_len", "tokens", "rows"])
def pack_kernel(
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    perm_ptr: tl.tensor,
    mean_query_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    entropies_ptr: tl.tensor,
    k_strides: Strides,
    v_strides: Strides,
    heads: tl.tensor,
    batch_heads: tl.tensor,
    video_len: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    scale_log2: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> None:
    head, block = cta_head(batch_heads)
    ids, exists = block_ids(perm_ptr, head, block, video_len, tokens)
    k = tl.load(rows_at(k_ptr, k_strides, heads, head, ids, HEAD_DIM), exists, 0.0)
    v = tl.load(rows_at(v_ptr, v_strides, heads, head, ids, HEAD_DIM), exists, 0.0)
    k, scale_log2 = (
        tl.where(scale_log2 < 0, -k, k),
        tl.abs(scale_log2),
    )  # the online softmax takes no negative scale
    dims = tl.arange(0, HEAD_DIM)
    packed = (head * rows + block * BLOCK + tl.arange(0, BLOCK))[:, None] * HEAD_DIM + dims[None, :]
    tl.store(keys_ptr + packed, k)
    tl.store(values_ptr + packed, v)

    blocks = video_len // BLOCK
    if block < blocks:
        logits = tl.sum(k * tl.load(mean_query_ptr + head * HEAD_DIM + dims)[None, :], 1) * scale_log2
        logits -= tl.max(logits)
        weights = tl.exp2(logits)
        total = tl.sum(weights)
        weights /= total
        summary = (head * rows + tl.cdiv(tokens, BLOCK) * BLOCK + block) * HEAD_DIM + dims
        tl.store(keys_ptr + summary, tl.sum(weights[:, None] * k, 0))
        tl.store(values_ptr + summary, tl.sum(weights[:, None] * v, 0))
        tl.store(entropies_ptr + head * blocks + block, tl.log2(total) - tl.sum(weights * logits))


def pack(k: Tensor, v: Tensor, perm: Tensor, mean_query: Tensor, scale_log2: float) -> Packed:
    batch, tokens, heads, head_dim = k.shape
    video_len = perm.shape[2]
    blocks, token_blocks = video_len // BLOCK_TOKENS, ceil_div(tokens, BLOCK_TOKENS)
    rows = (token_blocks + ceil_div(blocks, BLOCK_TOKENS)) * BLOCK_TOKENS
    both = k.new_empty((2, batch, heads, rows, head_dim))
    both[:, :, :, -BLOCK_TOKENS:].zero_()
    packed = Packed(both[0], both[1], k.new_empty((batch, heads, blocks), dtype=torch.float32))
    pack_kernel[(batch * heads * token_blocks,)](
        k,
        v,
        perm,
        mean_query,
        *packed,
        k_strides=Strides(*k.stride()),
        v_strides=Strides(*v.stride()),
        heads=heads,
        batch_heads=batch * heads,
        video_len=video_len,
        tokens=tokens,
        rows=rows,
        scale_log2=scale_log2,
        HEAD_DIM=head_dim,
        **compiler_options(configured_for(PackConfig(), k)),
    )
    return packed
