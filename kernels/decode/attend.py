"""Attention over one split of a sequence's keys.

A program owns one sequence, one KV head with all the query heads that share it, and one split of the keys.
The group's queries are the rows of a tensor-core product, so each K and V tile is read once for all of them.
A tile is a run of positions, each looked up in the table, so it spans pages of any size.
Splits are cut here from the real length, so the host never reads one and a captured graph stays right.

A prefix that all sequences share is one more sequence, whose rows are the whole batch's queries. That launch
is bound by arithmetic and the next, over each sequence's own keys, by memory, so the two run side by side.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.launch import ceil_div
from kcli.kernels.common.numerics import LN_2, LOG2_E, dot, softmax_finish, softmax_step
from kcli.kernels.common.overlap import early_launch, let_next_start, wait_for_previous


@triton.jit
def _first_hidden_key(
    table_ptr: tl.tensor,
    stride: tl.tensor,
    pages: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    PAGE_SIZE: tl.constexpr,
) -> tl.tensor:
    """Where the first page outside the cache begins, or else `end`."""
    BLOCK_PAGES: tl.constexpr = 256
    hidden = tl.full([BLOCK_PAGES], end, tl.int32)
    for first in tl.range(begin // PAGE_SIZE, tl.cdiv(end, PAGE_SIZE), BLOCK_PAGES, num_stages=1):
        columns = first + tl.arange(0, BLOCK_PAGES)
        page = tl.load(table_ptr + columns.to(tl.int64) * stride, mask=columns * PAGE_SIZE < end, other=-1)
        hidden = tl.where((page >= 0) & (page < pages), hidden, tl.minimum(hidden, columns * PAGE_SIZE))
    return tl.min(hidden)


# Sizes that change from one serving step to the next must not each compile a variant.
@triton.jit(do_not_specialize=["batch", "pages", "table_width", "prefix_pages", "stride_table_batch"])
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
    prefix_pages: tl.tensor,  # or None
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
    EARLY: tl.constexpr,
) -> None:
    sequence = (tl.program_id(0) // KV_HEADS).to(tl.int64)
    kv_head = (tl.program_id(0) % KV_HEADS).to(tl.int64)
    split = tl.program_id(1)
    rows = tl.program_id(2) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    is_query = rows < (batch * GROUP if IN_PREFIX else GROUP)
    sequences, heads = sequence + rows // GROUP, kv_head * GROUP + rows % GROUP
    dims = tl.arange(0, BLOCK_DIM).to(tl.int64)[None, :]
    query_mask = is_query[:, None] & (dims < HEAD_DIM)

    AFTER_PREFIX: tl.constexpr = prefix_pages is not None and not IN_PREFIX
    wait_for_previous(EARLY and not AFTER_PREFIX)  # there, the prefix's launch has waited already
    if IN_PREFIX:
        let_next_start(EARLY)
        length = prefix_pages * PAGE_SIZE
    else:
        length = tl.load(lens_ptr + sequence * stride_lens)
        length = tl.minimum(tl.maximum(length, 0), table_width * PAGE_SIZE).to(tl.int32)
        if not AFTER_PREFIX:
            table_ptr += sequence * stride_table_batch
        elif length >= prefix_pages * PAGE_SIZE:
            table_ptr += sequence * stride_table_batch + prefix_pages.to(tl.int64) * stride_table_page
            length -= prefix_pages * PAGE_SIZE
        # Else the sequence ends inside the prefix, and reads its part of that here, from the table's row 0.
    split_tiles = tl.cdiv(tl.cdiv(length, BLOCK_KEYS), tl.num_programs(1))
    first_tile = split * split_tiles
    end = tl.minimum((first_tile + split_tiles) * BLOCK_KEYS, length)

    q_ptr += sequences[:, None] * stride_q_batch + heads[:, None] * stride_q_head + dims * stride_q_dim
    q = tl.load(q_ptr, mask=query_mask, other=0.0)
    k_ptr += kv_head * stride_k_head + dims * stride_k_dim
    v_ptr += kv_head * stride_v_head + dims * stride_v_dim

    row_max = tl.full([BLOCK_ROWS], float("-inf"), tl.float32)
    row_sum = tl.zeros([BLOCK_ROWS], tl.float32)
    acc = tl.zeros([BLOCK_ROWS, BLOCK_DIM], tl.float32)
    # A prefix goes without masks, which would double a tile's instructions, up to its first hidden key.
    for MASKED in tl.static_range(0 if IN_PREFIX else 1, 2):
        if MASKED:
            end_tile = tl.cdiv(end, BLOCK_KEYS)
        else:
            hidden = _first_hidden_key(
                table_ptr, stride_table_page, pages, first_tile * BLOCK_KEYS, end, PAGE_SIZE
            )
            end_tile = tl.maximum(first_tile, hidden // BLOCK_KEYS)
        for tile in tl.range(first_tile, end_tile, num_stages=1 if IN_PREFIX and MASKED else None):
            keys = (tile * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)).to(tl.uint32)  # so that // and % are cheap
            page_ptrs = table_ptr + (keys // PAGE_SIZE).to(tl.int64) * stride_table_page
            cache_mask = dims < HEAD_DIM
            if MASKED:
                page = tl.load(page_ptrs, mask=keys.to(tl.int32) < end, other=-1)
                visible = (page >= 0) & (page < pages)
                cache_mask &= visible[:, None]
            else:
                page = tl.load(page_ptrs)
            page, slot = page.to(tl.int64)[:, None], (keys % PAGE_SIZE).to(tl.int64)[:, None]
            k = tl.load(k_ptr + page * stride_k_page + slot * stride_k_slot, mask=cache_mask, other=0.0)
            v = tl.load(v_ptr + page * stride_v_page + slot * stride_v_slot, mask=cache_mask, other=0.0)

            scores = dot(q, tl.trans(k), None) * (scale * LOG2_E)
            if MASKED:
                scores = tl.where(visible[None, :], scores, float("-inf"))
            weights, rescale, row_max, row_sum = softmax_step(scores, row_max, row_sum, BASE_2=True)
            acc = dot(weights.to(v.dtype), v, acc * rescale[:, None])
        first_tile = end_tile

    normaliser, lse = softmax_finish(row_max, row_sum, BASE_2=True)
    out_ptr += split.to(tl.int64) * stride_out_split + sequences[:, None] * stride_out_batch
    out_ptr += heads[:, None] * stride_out_head + dims * stride_out_dim
    tl.store(out_ptr, acc * normaliser[:, None], mask=query_mask)
    if IN_PREFIX:
        lengths = tl.load(lens_ptr + sequences * stride_lens, mask=is_query, other=0)
        lse = tl.where(lengths < length, float("-inf"), lse)
    if lse_ptr is not None:
        tl.store(lse_ptr + (split * KV_HEADS * GROUP + heads) * batch + sequences, lse * LN_2, mask=is_query)
    if AFTER_PREFIX and tl.program_id(0) == tl.num_programs(0) - 1:
        wait_for_previous(EARLY)  # so that whatever waits for this launch also finds the prefix done


class Tiles(NamedTuple):
    rows: int
    keys: int
    dim: int
    warps: int
    stages: int
    registers: int | None = None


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
    prefix_pages: int | None = None,
    in_prefix: bool = False,
) -> None:
    """Fill `outputs`, [splits, B, H, D] or for one split [B, H, D], and the contiguous `lses`.

    With `prefix_pages`, the states cover the keys after the shared prefix, or with `in_prefix` those in it.
    """
    q, k_cache, v_cache, seq_lens, block_tables, scale = problem
    batch, heads, head_dim = q.shape
    pages, kv_heads, page_size, _ = k_cache.shape
    group = heads // kv_heads
    splits, split_stride = (1, 0) if outputs.ndim == 3 else (outputs.shape[0], outputs.stride(0))
    sequences, rows = (1, batch * group) if in_prefix else (batch, group)
    attend_split_kernel[sequences * kv_heads, splits, ceil_div(rows, tiles.rows)](
        q, k_cache, v_cache, seq_lens, block_tables, outputs, lses,
        head_dim**-0.5 if scale is None else float(scale), batch, pages, block_tables.shape[1], prefix_pages,
        *q.stride(), *k_cache.stride(), *v_cache.stride(),
        *seq_lens.stride(), *block_tables.stride(), split_stride, *outputs.stride()[-3:],
        KV_HEADS=kv_heads, GROUP=group, HEAD_DIM=head_dim, PAGE_SIZE=page_size, IN_PREFIX=in_prefix,
        BLOCK_ROWS=tiles.rows, BLOCK_KEYS=tiles.keys, BLOCK_DIM=tiles.dim,
        num_warps=tiles.warps, num_stages=tiles.stages, maxnreg=tiles.registers, **early_launch(q.device),
    )  # fmt: skip
