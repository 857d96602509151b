"""Split-KV attention over a shared prefix, or over the suffixes that follow it.

In the prefix launch, a CTA owns one KV head, a block of the whole batch's queries, and one split of the keys.
It is compute-bound. In the suffix launch, a CTA owns one split of one sequence's own keys. That is
memory-bound, so PDL runs the two side by side. To share an SM they need fewer registers than `decode_kernel`,
so they have no Stream-K: every sequence has the same number of splits.
"""

import triton
import triton.language as tl

from kcli.kernels.common.dependent_launch import pdl_launch_dependents, pdl_wait
from kcli.kernels.common.numerics import dot
from kcli.kernels.common.softmax import LN_2, LOG2_E, softmax_finish, softmax_step
from kcli.kernels.paged.cache import CacheStrides, TokenStrides
from kcli.kernels.paged.gather import BlockTable, first_invalid_key, gather_tile, locate_tile


# Sizes that change from one serving step to the next must not each compile a variant.
@triton.jit(
    do_not_specialize=["batch", "pages", "table_width", "prefix_pages", "first_partial", "stride_table_batch"]
)
def prefix_split_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    lens_ptr: tl.tensor,
    table_ptr: tl.tensor,
    out_ptr: tl.tensor,  # [partials, B, H, D], contiguous
    lse_ptr: tl.tensor,  # [partials, H, B], contiguous
    scale: tl.tensor,
    batch: tl.tensor,
    pages: tl.tensor,
    table_width: tl.tensor,
    prefix_pages: tl.tensor,
    first_partial: tl.tensor,
    q_strides: TokenStrides,
    k_strides: CacheStrides,
    v_strides: CacheStrides,
    stride_lens: tl.tensor,
    stride_table_batch: tl.tensor,
    stride_table_page: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    IN_PREFIX: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    sequence = (tl.program_id(0) // KV_HEADS).to(tl.int64)
    kv_head = (tl.program_id(0) % KV_HEADS).to(tl.int64)
    split = tl.program_id(1)
    rows = tl.program_id(2) * BLOCK_M + tl.arange(0, BLOCK_M)
    is_query = rows < (batch * GROUP if IN_PREFIX else GROUP)
    sequences, heads = sequence + rows // GROUP, kv_head * GROUP + rows % GROUP
    dims = tl.arange(0, BLOCK_D).to(tl.int64)[None, :]
    query_mask = is_query[:, None] & (dims < HEAD_DIM)

    pdl_wait(PDL and IN_PREFIX)  # the suffix launch starts only after this
    if IN_PREFIX:
        pdl_launch_dependents(PDL)
        length = prefix_pages * PAGE_SIZE
    else:
        length = tl.load(lens_ptr + sequence * stride_lens)
        length = tl.minimum(tl.maximum(length, 0), table_width * PAGE_SIZE).to(tl.int32)
        if length >= prefix_pages * PAGE_SIZE:
            table_ptr += sequence * stride_table_batch + prefix_pages.to(tl.int64) * stride_table_page
            length -= prefix_pages * PAGE_SIZE
        # Else the sequence ends inside the prefix, and is read here, through the table's row 0.
    split_tiles = tl.cdiv(tl.cdiv(length, BLOCK_N), tl.num_programs(1))
    first_tile = split * split_tiles
    end = tl.minimum((first_tile + split_tiles) * BLOCK_N, length)

    q_ptr += sequences[:, None] * q_strides.batch + heads[:, None] * q_strides.head + dims * q_strides.dim
    q = tl.load(q_ptr, mask=query_mask, other=0.0)
    k_ptr += kv_head * k_strides.head + dims * k_strides.dim
    v_ptr += kv_head * v_strides.head + dims * v_strides.dim

    row_max = tl.full([BLOCK_M], float("-inf"), tl.float32)
    row_sum = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    table = BlockTable(table_ptr, stride_table_page, pages)
    # Masks would double a tile's instructions, so the prefix has none up to its first invalid key.
    for MASKED in tl.static_range(0 if IN_PREFIX else 1, 2):
        if MASKED:
            end_tile = tl.cdiv(end, BLOCK_N)
        else:
            invalid = first_invalid_key(table, first_tile * BLOCK_N, end, PAGE_SIZE)
            end_tile = tl.maximum(first_tile, invalid // BLOCK_N)
        for tile in tl.range(first_tile, end_tile, num_stages=1 if IN_PREFIX and MASKED else None):
            slots = locate_tile(table, tile, None, end if MASKED else None, BLOCK_N, PAGE_SIZE)
            k = gather_tile(k_ptr, k_strides, slots, dims < HEAD_DIM)
            v = gather_tile(v_ptr, v_strides, slots, dims < HEAD_DIM)

            scores = dot(q, tl.trans(k), None) * (scale * LOG2_E)
            if MASKED:
                scores = tl.where(slots.is_valid[None, :], scores, float("-inf"))
            weights, rescale, row_max, row_sum = softmax_step(scores, row_max, row_sum, BASE_2=True)
            acc = dot(weights.to(v.dtype), v, acc * rescale[:, None])
        first_tile = end_tile

    normaliser, lse = softmax_finish(row_max, row_sum, BASE_2=True)
    partial = (first_partial + split).to(tl.int64)
    out_ptr += ((partial * batch + sequences) * (KV_HEADS * GROUP) + heads)[:, None] * HEAD_DIM + dims
    tl.store(out_ptr, acc * normaliser[:, None], mask=query_mask)
    if IN_PREFIX:
        lengths = tl.load(lens_ptr + sequences * stride_lens, mask=is_query, other=0)
        lse = tl.where(lengths < length, float("-inf"), lse)
    tl.store(lse_ptr + (partial * KV_HEADS * GROUP + heads) * batch + sequences, lse * LN_2, mask=is_query)
    if not IN_PREFIX and tl.program_id(0) == tl.num_programs(0) - 1:
        pdl_wait(PDL)  # so that whatever waits for this launch also finds the prefix done
