"""Paged decoding in one launch: packed GQA, with Stream-K over the keys.

Grid axis 0 picks a KV head and a block of the queries that share it. They are the rows of one MMA, so each K
and V tile is read once for all of them. Along axis 1, each CTA takes an equal range of the batch's KV tiles
(scheduler.py): the end of one sequence, some whole ones, and the start of another. The last CTA to finish a
split sequence combines it (combine.py). Axis 2 divides a very large batch.

Several new tokens see different keys, and a weight of 0 does not hide a value that is NaN or infinite. So if
their sums are not finite, the CTA retries its tiles for one token at a time.

An option that is not used is None, and compiles to nothing.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from kcli.kernels.common.dependent_launch import pdl_wait
from kcli.kernels.common.fp8 import as_fp16, load_scale
from kcli.kernels.common.numerics import all_finite, dot, tanh
from kcli.kernels.common.softmax import LOG2_E, SoftmaxState, softmax_step
from kcli.kernels.paged.cache import TokenStrides
from kcli.kernels.paged.combine import combine_if_last, store_partial
from kcli.kernels.paged.decode.epilogue import NO_ROW, Output, queries_at, store_output
from kcli.kernels.paged.gather import BlockTable, apply_key_mask, gather_tile, locate_tile, upcast
from kcli.kernels.paged.scheduler import cta_of, first_tile_of, sequence_of, stream_k, visible_keys
from kcli.kernels.paged.workspace import close_counter, open_counter
from kcli.kernels.runtime.compat import as_mask

_ALL_TOKENS = tl.constexpr(-1)


class TileStrides(NamedTuple):
    """Of K or V within one KV head."""

    page: int
    slot: int
    dim: int
    chunk: int = 0  # between chunks of K_CHUNK channels


@triton.jit
def _next_retry(
    retry: tl.tensor, is_finite: tl.tensor, rows: tl.tensor, tokens: tl.tensor, SIZES: tl.constexpr
) -> tl.tuple:
    """Returns the rows, with NO_ROW for those not yet to be stored, and the token to retry next."""
    first_token = queries_at(tl.full([], 0, tl.int32), tokens, SIZES).token
    last_token = min(queries_at(tl.full([], SIZES.block_m - 1, tl.int32), tokens, SIZES).token, tokens - 1)
    all_done = (retry == _ALL_TOKENS) & is_finite
    is_ready = as_mask(all_done) | (queries_at(rows, tokens, SIZES).token == retry)
    next_retry = tl.where(all_done | (retry == last_token), _ALL_TOKENS, max(retry + 1, first_token))
    return tl.where(is_ready, rows, NO_ROW), next_retry


# Sizes that change from one serving step to the next must not each compile a variant.
@triton.jit(
    do_not_specialize=["batch", "pages", "capacity", "window_left", "stride_table_batch", "stride_mask_batch"]
)
def decode_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    lens_ptr: tl.tensor,
    table_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,  # [H, B·T], contiguous
    slopes_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    k_scale_ptr: tl.tensor,
    v_scale_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    workspace_ptr: tl.tensor,  # None if grid axis 1 has one CTA
    scale: tl.tensor,
    v_scale: tl.tensor,
    softcap: tl.tensor,
    window_left: tl.tensor,
    batch: tl.tensor,
    tokens: tl.tensor,
    pages: tl.tensor,
    capacity: tl.tensor,
    q_strides: TokenStrides,
    out_strides: TokenStrides,
    stride_k_page: tl.tensor,  # see `gather_tile`
    stride_v_page: tl.tensor,
    stride_k_head: tl.tensor,
    stride_v_head: tl.tensor,
    stride_lens: tl.tensor,
    stride_table_batch: tl.tensor,
    stride_table_page: tl.tensor,
    stride_slopes: tl.tensor,
    stride_sinks: tl.tensor,
    stride_mask_batch: tl.tensor,
    stride_mask_key: tl.tensor,
    K_STRIDES: tl.constexpr,  # TileStrides
    V_STRIDES: tl.constexpr,
    K_CHUNK: tl.constexpr,
    V_WIDTH: tl.constexpr,  # 2 loads fp8 in pairs, since ldmatrix transposes only 16-bit elements
    SEVERAL_TOKENS: tl.constexpr,
    FP8: tl.constexpr,
    HAS_FP8_CAST: tl.constexpr,
    SIZES: tl.constexpr,  # Sizes
    PDL: tl.constexpr,
) -> None:
    cta, kv_head = tl.program_id(1), (tl.program_id(0) % SIZES.kv_heads).to(tl.int64)
    rows = tl.arange(0, SIZES.block_m)
    token, heads, is_query = queries_at(rows, tokens, SIZES)
    dims = tl.arange(0, SIZES.block_d).to(tl.int64)[None, :]
    out_dims = tl.arange(0, SIZES.block_dv).to(tl.int64)[None, :]
    v_dims = tl.arange(0, SIZES.block_dv // V_WIDTH).to(tl.int64)[None, :]
    has_dim, has_v_dim = dims < SIZES.head_dim, v_dims < SIZES.v_head_dim // V_WIDTH
    q_ptr += (
        token.to(tl.int64)[:, None] * q_strides.token + heads[:, None] * q_strides.head + dims * q_strides.dim
    )
    k_ptr += kv_head * stride_k_head + dims % K_CHUNK * K_STRIDES.dim + dims // K_CHUNK * K_STRIDES.chunk
    v_ptr += kv_head * stride_v_head
    if V_WIDTH == 2:
        v_ptr = v_ptr.to(tl.pointer_type(tl.uint16))
    v_ptr += v_dims * V_STRIDES.dim

    pdl_wait(PDL)
    if k_scale_ptr is not None:
        scale *= load_scale(k_scale_ptr)
    if v_scale_ptr is not None:
        v_scale *= load_scale(v_scale_ptr)
    if slopes_ptr is not None:
        slopes = tl.load(slopes_ptr + heads * stride_slopes).to(tl.float32)[:, None] * LOG2_E
    output = Output(out_ptr, out_strides, lse_ptr, sinks_ptr, stride_sinks, v_scale, batch, tokens)

    window = None if window_left is None else window_left + tokens
    first_sequence = tl.program_id(2).to(tl.int64) * SIZES.block_batch
    sequences = first_sequence + tl.arange(0, SIZES.block_batch)
    lengths = tl.load(lens_ptr + sequences * stride_lens, mask=sequences < batch)
    if workspace_ptr is not None:
        open_counter(workspace_ptr, cta)
    tile_counts = tl.where(sequences < batch, visible_keys(lengths, capacity, window, SIZES.block_n).tiles, 0)
    schedule = stream_k(tile_counts)
    # In the schedule's numbering, the CTA's tiles are [begin, end), and the sequence's first is `start`.
    begin, end = first_tile_of(cta, schedule), first_tile_of(cta + 1, schedule)
    sequence, start = sequence_of(begin, tile_counts)
    sequence += first_sequence

    counter_in_use = False
    retry = tl.full([], _ALL_TOKENS, tl.int32)  # or the one token that is being retried
    while start < end:
        length = tl.load(lens_ptr + sequence * stride_lens)
        length, first_key, end_key, tiles = visible_keys(length, capacity, window, SIZES.block_n)
        first_tile = first_key // SIZES.block_n + max(begin - start, 0)
        end_tile = first_key // SIZES.block_n + min(end - start, tiles)
        if SEVERAL_TOKENS and retry != _ALL_TOKENS:
            end_key = min(end_key, length - tokens + retry + 1)
            if window_left is not None:
                first_key = max(first_key, length - tokens + retry - window_left)
        position = (length - tokens + token)[:, None]
        table = BlockTable(table_ptr + sequence * stride_table_batch, stride_table_page, pages)
        q = tl.load(q_ptr + sequence * q_strides.batch, mask=is_query[:, None] & has_dim, other=0.0)
        row_scale = scale
        if FP8 is not None and q.dtype == tl.bfloat16:
            q, unit = as_fp16(q)
            row_scale = scale * unit

        row_max = tl.full([SIZES.block_m], float("-inf"), tl.float32)
        # Reduced over the keys only after the loop, since that reduction crosses warps.
        sums = tl.full([SIZES.block_m, SIZES.block_n], 0.0, tl.float32)
        acc = tl.full([SIZES.block_m, SIZES.block_dv // V_WIDTH], 0.0, tl.float32)
        odd_acc = acc
        window_start = None if window_left is None else first_key
        for tile in range(first_tile, end_tile):
            keys = tile * SIZES.block_n + tl.arange(0, SIZES.block_n)
            slots = locate_tile(
                table, tile, window_start, end_key, SIZES.block_n, SIZES.page_size, SIZES.page_run
            )
            if mask_ptr is not None:
                slots = apply_key_mask(slots, keys, mask_ptr + sequence * stride_mask_batch, stride_mask_key)
            k = gather_tile(k_ptr, K_STRIDES, slots, has_dim, stride_k_page)
            v = gather_tile(v_ptr, V_STRIDES, slots, has_v_dim, stride_v_page)

            scores = dot(q, tl.trans(upcast(k, q.dtype, FP8, HAS_FP8_CAST)), None)
            if softcap is None:
                scores *= row_scale * LOG2_E
            else:
                scores = tanh(scores * (row_scale / softcap)) * (softcap * LOG2_E)
            if slopes_ptr is not None:
                scores -= slopes * (position - keys[None, :])
            visible = slots.is_valid[None, :]
            if SEVERAL_TOKENS:
                visible &= keys[None, :] <= position
                if window_left is not None:
                    visible &= keys[None, :] >= position - window_left
            scores = tl.where(visible, scores, float("-inf"))
            weights, rescale, row_max, _ = softmax_step(scores, row_max, 0.0, BASE_2=True)
            sums = sums * rescale[:, None] + weights
            weights = weights.to(q.dtype)
            acc = dot(weights, upcast(v, q.dtype, FP8, HAS_FP8_CAST), acc * rescale[:, None])
            if V_WIDTH == 2:
                odd_acc = dot(weights, upcast(v >> 8, q.dtype, FP8, HAS_FP8_CAST), odd_acc * rescale[:, None])

        state = SoftmaxState(tl.interleave(acc, odd_acc) if V_WIDTH == 2 else acc, row_max, tl.sum(sums, 1))
        ready_rows = rows
        if SEVERAL_TOKENS:
            ready_rows, retry = _next_retry(retry, all_finite(state.acc), rows, tokens, SIZES)
        if workspace_ptr is None or (start >= begin and start + tiles <= end):
            store_output(state, ready_rows, out_dims, sequence, output, SIZES)
        else:
            first_cta, last_cta = cta_of(start, schedule), cta_of(start + tiles - 1, schedule)
            store_partial(workspace_ptr, first_cta, cta - first_cta, state, ready_rows, out_dims, SIZES)
            if retry == _ALL_TOKENS:
                counter_in_use = combine_if_last(
                    workspace_ptr, first_cta, last_cta, sequence, output, store_output, SIZES
                )
        if retry == _ALL_TOKENS:
            sequence, start = sequence + 1, start + tiles
    if workspace_ptr is not None and not counter_in_use:
        close_counter(workspace_ptr, cta)
