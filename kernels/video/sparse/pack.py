"""K and V in block order, for TMA loads: a head's blocks, and then a summary key and value for each block.

A block is read about a hundred times, so one pass that makes it contiguous pays. The same CTA computes the
summary: the block's keys and values, weighted as the head's mean query would attend to them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.numerics import dot, split_hi_lo
from kcli.kernels.common.softmax import LN_2
from kcli.kernels.runtime.integers import ceil_div
from kcli.kernels.runtime.launch import compiler_options
from kcli.kernels.video.layout import (
    BLOCK,
    BLOCK_TOKENS,
    MAX_HEAD_DIM,
    Strides,
    Video,
    block_d,
    cta_head,
    head_sizes,
    ids_at,
    load_rows,
    padded_blocks,
    rows_at,
    sequence_of,
    strides_of,
    table_width,
)
from kcli.kernels.video.problem import configured_for
from kcli.kernels.video.sparse.config import pack_config

SPREAD_QUERIES = tl.constexpr(64)


class Packed(NamedTuple):
    k: Tensor
    """[batch, heads, rows, padded D]: the tokens and then the summaries, each zero-padded to whole blocks."""
    v: Tensor
    gains: Tensor
    """fp32 [batch, heads, B]: what a summary's logit gains, in base 2."""


class Spread(NamedTuple):
    """What routing within a budget asks about each block of keys."""

    queries: Tensor
    """[batch, heads, SPREAD_QUERIES, padded D]: a sample, less its mean."""
    means: Tensor
    """fp16 [batch, heads, padded B, padded D], padded with zeros."""
    variances: Tensor
    """fp32 [batch, heads, padded B]: of a sampled query's logits in base 2, on average. Padded with −inf."""


@triton.jit
def packed_rows(tokens: tl.tensor, video_len: tl.tensor) -> tl.tuple:
    """The first summary's row in a head, and the head's number of rows."""
    first_summary = tl.cdiv(tokens, BLOCK) * BLOCK
    return first_summary, first_summary + tl.cdiv(video_len // BLOCK, BLOCK) * BLOCK


@triton.jit
def _times(vector: tl.tensor, matrix: tl.tensor) -> tl.tensor:
    """In fp32. As an MMA on the vector's high and low parts, it takes few registers, for occupancy."""
    if matrix.dtype == tl.float32:
        return tl.sum(vector[:, None] * matrix, 0)
    else:
        high, low = split_hi_lo(vector[None, :], matrix.dtype)
        rows = tl.arange(0, 16)[:, None]
        return tl.sum(tl.dot(tl.where(rows == 0, high, tl.where(rows == 1, low, 0.0)), matrix), 0)


@triton.jit
def _store_spread(
    k: tl.tensor, spread: Spread, head: tl.tensor, index: tl.tensor, scale_log2: tl.tensor
) -> tl.tensor:
    """Returns the variance."""
    dims = tl.arange(0, k.shape[1])
    sample = head * SPREAD_QUERIES + tl.arange(0, SPREAD_QUERIES)
    queries = tl.load(spread.queries + sample[:, None] * k.shape[1] + dims[None, :])
    logits = dot(queries, tl.trans(k), tl.zeros([SPREAD_QUERIES, BLOCK], tl.float32))
    deviations = (logits - tl.sum(logits, 1)[:, None] / BLOCK) * scale_log2
    variance = tl.sum(tl.sum(deviations * deviations, 1)) / (BLOCK * SPREAD_QUERIES)
    tl.store(spread.variances + index, variance)
    tl.store(spread.means + index * k.shape[1] + dims, _times(tl.full([BLOCK], 1 / BLOCK, tl.float32), k))
    return variance


@triton.jit(do_not_specialize=["heads", "batch_heads", "video_start", "video_len", "tokens"])
def pack_kernel(
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    perm_ptr: tl.tensor,
    mean_query_ptr: tl.tensor,
    packed: Packed,
    spread: Spread,  # or None
    only_ptr: tl.tensor,  # or None
    key_lens_ptr: tl.tensor,  # or None
    k_strides: Strides,
    v_strides: Strides,
    heads: tl.tensor,
    batch_heads: tl.tensor,
    video_start: tl.tensor,
    video_len: tl.tensor,
    tokens: tl.tensor,
    channels: tl.tensor,
    scale_log2: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    head, block = cta_head(batch_heads)
    if only_ptr is not None:  # noqa: SIM102 - only the outer test is made at compile time
        if not tl.load(only_ptr + head):
            return
    sequence = sequence_of(key_lens_ptr, head // heads, video_start, video_len, tokens)
    positions, dims = block * BLOCK + tl.arange(0, BLOCK), tl.arange(0, BLOCK_D)
    ids, exists = ids_at(perm_ptr, head, positions, sequence)
    exists &= positions < sequence.key_len
    k = load_rows(k_ptr, k_strides, heads, head, ids, exists, dims, HEAD_DIM)
    is_wanted = (dims < channels)[None, :]
    v_ptr = rows_at(v_ptr, v_strides, heads, head, ids, dims[None, :])
    v = tl.load(v_ptr, exists[:, None] & is_wanted & (dims < HEAD_DIM)[None, :], 0.0)
    k = tl.where(scale_log2 < 0, -k, k)  # the online softmax takes no negative scale
    scale_log2 = tl.abs(scale_log2)
    first_summary, rows = packed_rows(tokens, video_len)
    offsets = (head * rows + positions)[:, None] * BLOCK_D + dims[None, :]
    tl.store(packed.k + offsets, k)
    tl.store(packed.v + offsets, v, is_wanted)

    blocks = video_len // BLOCK
    if block < blocks:
        logits = _times(tl.load(mean_query_ptr + head * BLOCK_D + dims), tl.trans(k)) * scale_log2
        logits -= tl.max(logits)
        weights = tl.exp2(logits)
        total = tl.sum(weights)
        weights /= total
        summary = (head * rows + first_summary + block) * BLOCK_D + dims
        tl.store(packed.k + summary, _times(weights, k))
        tl.store(packed.v + summary, _times(weights, v))
        gain = tl.log2(total) - tl.sum(weights * logits)  # the weights' entropy
        if spread is not None:
            variance = _store_spread(k, spread, head, head * table_width(blocks) + block, scale_log2)
            # For other queries the logit is about σ²/2 too low. But the value is off too, so restore half.
            gain += tl.log2(1 + variance * LN_2 * LN_2) / 4
        tl.store(packed.gains + head * blocks + block, gain)


def new_packed(q: Tensor, video: Video) -> Packed:
    """Grouped KV heads are packed once for each query head, since each has its own order."""
    batch, tokens, heads, _ = q.shape
    rows = (ceil_div(tokens, BLOCK_TOKENS) + ceil_div(video.blocks, BLOCK_TOKENS)) * BLOCK_TOKENS
    both = q.new_empty((2, batch, heads, rows, block_d(q)))
    both[:, :, :, -BLOCK_TOKENS:].zero_()
    return Packed(both[0], both[1], q.new_empty((batch, heads, video.blocks), dtype=torch.float32))


def new_spread(queries: Tensor, video: Video) -> Spread:
    shape = *queries.shape[:2], padded_blocks(video.blocks)
    means = queries.new_zeros((*shape, queries.shape[3]), dtype=torch.float16)
    return Spread(queries.contiguous(), means, means.new_full(shape, -torch.inf, dtype=torch.float32))


def pack(
    k: Tensor,
    v: Tensor,
    perm: Tensor,
    mean_query: Tensor,
    video: Video,
    scale_log2: float,
    packed: Packed,
    spread: Spread | None = None,
    only: Tensor | None = None,
    channels: int = MAX_HEAD_DIM,
) -> None:
    """Fills `packed` and `spread`, for the heads that `only` [batch, heads] marks, or else for all.

    V gets only its first `channels`.
    """
    (batch, heads, _), tokens = perm.shape, k.shape[1]
    pack_kernel[(batch * heads * ceil_div(tokens, BLOCK_TOKENS),)](
        k,
        v,
        perm,
        mean_query,
        packed,
        spread,
        only,
        k_strides=strides_of(k, heads),
        v_strides=strides_of(v, heads),
        heads=heads,
        batch_heads=batch * heads,
        tokens=tokens,
        channels=channels,
        scale_log2=scale_log2,
        **video.arguments(),
        **head_sizes(k),
        **compiler_options(configured_for(pack_config(k.itemsize), k)),
    )
