"""Attention over one split of a sequence's keys.

A program owns one sequence, one KV head with all the query heads that share it, and one split of the keys.
The group's queries are the rows of a tensor-core product, so each K and V tile is read once for all of them.
A tile is a run of positions, each looked up in the table, so it spans pages of any size.
Splits are cut here from the real length, so the host never reads one and a captured graph stays right.

A prefix that all sequences share is one more sequence, whose rows are the whole batch's queries.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.launch import COMPILER_OPTIONS, ceil_div
from kcli.kernels.common.numerics import dot, softmax_finish, softmax_step


# Sizes that change from one serving step to the next must not each compile a variant.
@triton.jit(do_not_specialize=["batch", "pages", "table_width", "prefix_len", "stride_table_batch"])
def attend_split_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    lens_ptr: tl.tensor,
    table_ptr: tl.tensor,
    out_ptr: tl.tensor,  # [splits, B, H, D]
    lse_ptr: tl.tensor,  # [splits, H, B], contiguous, or None
    scale: tl.tensor,
    batch: tl.tensor,
    pages: tl.tensor,
    table_width: tl.tensor,
    prefix_len: tl.tensor,  # or None
    stride_q_batch: tl.tensor,
    stride_q_head: tl.tensor,
    stride_q_dim: tl.tensor,
    stride_k_page: tl.tensor,
    stride_k_head: tl.tensor,
    stride_k_slot: tl.tensor,
    stride_k_dim: tl.tensor,
    stride_v_page: tl.tensor,
    stride_v_head: tl.tensor,
    stride_v_slot: tl.tensor,
    stride_v_dim: tl.tensor,
    stride_lens: tl.tensor,
    stride_table_batch: tl.tensor,
    stride_table_page: tl.tensor,
    stride_out_split: tl.tensor,
    stride_out_batch: tl.tensor,
    stride_out_head: tl.tensor,
    stride_out_dim: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    IN_PREFIX: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    sequence = (tl.program_id(0) // KV_HEADS).to(tl.int64)
    kv_head = (tl.program_id(0) % KV_HEADS).to(tl.int64)
    split = tl.program_id(1)
    rows = tl.program_id(2) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    is_query = rows < (batch * GROUP if IN_PREFIX else GROUP)
    sequences, heads = sequence + rows // GROUP, kv_head * GROUP + rows % GROUP
    dims = tl.arange(0, BLOCK_DIM).to(tl.int64)[None, :]
    query_mask = is_query[:, None] & (dims < HEAD_DIM)

    if IN_PREFIX:
        begin, end = 0, prefix_len
    else:
        length = tl.load(lens_ptr + sequence * stride_lens)
        begin, end = 0, tl.minimum(tl.maximum(length, 0), table_width * PAGE_SIZE).to(tl.int32)
        if prefix_len is not None:
            # A sequence that ends inside the prefix reads its part here, from the table's row 0.
            begin = tl.where(end < prefix_len, 0, prefix_len)
            sequence = tl.where(end < prefix_len, 0, sequence)
    split_keys = tl.cdiv(tl.cdiv(end - begin, BLOCK_KEYS), tl.num_programs(1)) * BLOCK_KEYS
    begin += split * split_keys
    end = tl.minimum(begin + split_keys, end)

    q_ptr += sequences[:, None] * stride_q_batch + heads[:, None] * stride_q_head + dims * stride_q_dim
    q = tl.load(q_ptr, mask=query_mask, other=0.0)
    k_ptr += kv_head * stride_k_head + dims * stride_k_dim
    v_ptr += kv_head * stride_v_head + dims * stride_v_dim
    table_ptr += sequence * stride_table_batch

    row_max = tl.full([BLOCK_ROWS], float("-inf"), tl.float32)
    row_sum = tl.zeros([BLOCK_ROWS], tl.float32)
    acc = tl.zeros([BLOCK_ROWS, BLOCK_DIM], tl.float32)
    for first in range(begin, end, BLOCK_KEYS):
        keys = first + tl.arange(0, BLOCK_KEYS)
        columns = (keys // PAGE_SIZE).to(tl.int64)
        page = tl.load(table_ptr + columns * stride_table_page, mask=keys < end, other=-1)
        visible = (page >= 0) & (page < pages)
        page = page.to(tl.int64)[:, None]
        slot = (keys % PAGE_SIZE).to(tl.int64)[:, None]
        cache_mask = visible[:, None] & (dims < HEAD_DIM)
        k = tl.load(k_ptr + page * stride_k_page + slot * stride_k_slot, mask=cache_mask, other=0.0)
        v = tl.load(v_ptr + page * stride_v_page + slot * stride_v_slot, mask=cache_mask, other=0.0)

        scores = tl.where(visible[None, :], dot(q, tl.trans(k), None) * scale, float("-inf"))
        weights, rescale, row_max, row_sum = softmax_step(scores, row_max, row_sum)
        acc = dot(weights.to(v.dtype), v, acc * rescale[:, None])

    normaliser, lse = softmax_finish(row_max, row_sum)
    out_ptr += split.to(tl.int64) * stride_out_split + sequences[:, None] * stride_out_batch
    out_ptr += heads[:, None] * stride_out_head + dims * stride_out_dim
    tl.store(out_ptr, acc * normaliser[:, None], mask=query_mask)
    if IN_PREFIX:
        lengths = tl.load(lens_ptr + sequences * stride_lens, mask=is_query, other=0)
        lse = tl.where(lengths < prefix_len, float("-inf"), lse)
    if lse_ptr is not None:
        tl.store(lse_ptr + (split * KV_HEADS * GROUP + heads) * batch + sequences, lse, mask=is_query)


class Tiles(NamedTuple):
    rows: int
    keys: int
    dim: int
    warps: int
    stages: int


class Problem(NamedTuple):
    """A decoder's checked arguments."""

    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    seq_lens: Tensor
    block_tables: Tensor
    scale: float | None


def attend(
    problem: Problem,
    tiles: Tiles,
    outputs: Tensor,
    lses: Tensor | None,
    prefix_len: int | None = None,
    in_prefix: bool = False,
) -> None:
    """Fill `outputs`, [splits, B, H, D] or for one split [B, H, D], and the contiguous `lses`.

    With `prefix_len`, the states cover the keys after the shared prefix, or with `in_prefix` those in it.
    """
    q, k_cache, v_cache, seq_lens, block_tables, scale = problem
    batch, heads, head_dim = q.shape
    pages, kv_heads, page_size, _ = k_cache.shape
    group = heads // kv_heads
    splits, split_stride = (1, 0) if outputs.ndim == 3 else (outputs.shape[0], outputs.stride(0))
    sequences, rows = (1, batch * group) if in_prefix else (batch, group)
    attend_split_kernel[sequences * kv_heads, splits, ceil_div(rows, tiles.rows)](
        q, k_cache, v_cache, seq_lens, block_tables, outputs, lses,
        head_dim**-0.5 if scale is None else float(scale), batch, pages, block_tables.shape[1], prefix_len,
        *q.stride(), *k_cache.stride(), *v_cache.stride(),
        *seq_lens.stride(), *block_tables.stride(), split_stride, *outputs.stride()[-3:],
        KV_HEADS=kv_heads, GROUP=group, HEAD_DIM=head_dim, PAGE_SIZE=page_size, IN_PREFIX=in_prefix,
        BLOCK_ROWS=tiles.rows, BLOCK_KEYS=tiles.keys, BLOCK_DIM=tiles.dim,
        num_warps=tiles.warps, num_stages=tiles.stages, **COMPILER_OPTIONS,
    )  # fmt: skip
