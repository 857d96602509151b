"""Attention over one split of a shared prefix, or of the keys that follow it.

The prefix is a sequence whose queries are the whole batch's: a program owns one KV head, a block of those
queries, and one split of the keys. That launch is bound by arithmetic. The next, in which a program owns one
split of one sequence's own keys, is bound by memory, so the two run side by side. To leave each other room
they are plainer than `decode_kernel`, and cut every sequence into the same number of splits.
"""

import triton
import triton.language as tl

from kcli.kernels.common.dependent_launch import let_next_start, wait_for_previous
from kcli.kernels.common.numerics import LN_2, LOG2_E, dot, softmax_finish, softmax_step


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
@triton.jit(
    do_not_specialize=["batch", "pages", "table_width", "prefix_pages", "first_state", "stride_table_batch"]
)
def prefix_split_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    lens_ptr: tl.tensor,
    table_ptr: tl.tensor,
    out_ptr: tl.tensor,  # [states, B, H, D], contiguous
    lse_ptr: tl.tensor,  # [states, H, B], contiguous
    scale: tl.tensor,
    batch: tl.tensor,
    pages: tl.tensor,
    table_width: tl.tensor,
    prefix_pages: tl.tensor,
    first_state: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    stride_lens: tl.tensor,
    stride_table_batch: tl.tensor,
    stride_table_page: tl.tensor,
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
    stride_q_batch, stride_q_head, stride_q_dim = q_strides
    stride_k_page, stride_k_head, stride_k_slot, stride_k_dim = k_strides
    stride_v_page, stride_v_head, stride_v_slot, stride_v_dim = v_strides
    sequence = (tl.program_id(0) // KV_HEADS).to(tl.int64)
    kv_head = (tl.program_id(0) % KV_HEADS).to(tl.int64)
    split = tl.program_id(1)
    rows = tl.program_id(2) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    is_query = rows < (batch * GROUP if IN_PREFIX else GROUP)
    sequences, heads = sequence + rows // GROUP, kv_head * GROUP + rows % GROUP
    dims = tl.arange(0, BLOCK_DIM).to(tl.int64)[None, :]
    query_mask = is_query[:, None] & (dims < HEAD_DIM)

    wait_for_previous(EARLY and IN_PREFIX)  # for both launches
    if IN_PREFIX:
        let_next_start(EARLY)
        length = prefix_pages * PAGE_SIZE
    else:
        length = tl.load(lens_ptr + sequence * stride_lens)
        length = tl.minimum(tl.maximum(length, 0), table_width * PAGE_SIZE).to(tl.int32)
        if length >= prefix_pages * PAGE_SIZE:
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
    state = (first_state + split).to(tl.int64)
    out_ptr += ((state * batch + sequences) * (KV_HEADS * GROUP) + heads)[:, None] * HEAD_DIM + dims
    tl.store(out_ptr, acc * normaliser[:, None], mask=query_mask)
    if IN_PREFIX:
        lengths = tl.load(lens_ptr + sequences * stride_lens, mask=is_query, other=0)
        lse = tl.where(lengths < length, float("-inf"), lse)
    tl.store(lse_ptr + (state * KV_HEADS * GROUP + heads) * batch + sequences, lse * LN_2, mask=is_query)
    if not IN_PREFIX and tl.program_id(0) == tl.num_programs(0) - 1:
        wait_for_previous(EARLY)  # so that whatever waits for this launch also finds the prefix done
