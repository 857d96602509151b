"""Paged decoding in one launch, balanced on the device.

Grid axis 0 picks a KV head and a block of the queries that share it. They are the rows of a tensor-core
product, so each K and V tile is read once for all of them. Axis 1 picks a worker, which takes an equal share
of the batch's tiles (shares.py): the end of one sequence, whole ones, and the start of another. The last
worker to finish a shared sequence joins its pieces (pieces.py). Axis 2 cuts up a very large batch.

Several new tokens see different keys, and a weight of 0 does not hide a value that is NaN or infinite. So
where their sums are not finite, a worker goes over its tiles again, for one token at a time.

An option that is not used is None, and compiles to nothing.
"""

import triton
import triton.language as tl

from kcli.kernels.common.dependent_launch import wait_for_previous
from kcli.kernels.common.fp8 import load_scale
from kcli.kernels.common.numerics import (
    LOG2_E,
    all_finite,
    as_mask,
    dot,
    power_of_2_below,
    softmax_step,
    tanh,
)
from kcli.kernels.paged.combine import close_counter, leave, open_counter
from kcli.kernels.paged.decode.epilogue import hand_in, queries_at, write
from kcli.kernels.paged.gather import find_pages, widen
from kcli.kernels.paged.scheduler import busy_workers, sequence_at, share_start, visible_keys, worker_at

_TOGETHER, _NO_ROW = tl.constexpr(-1), tl.constexpr(1 << 30)


@triton.jit
def _as_fp16(q: tl.tensor) -> tl.tuple:
    """bf16 rows, each divided by a power of two that brings it into fp16's range; and those powers."""
    unit = power_of_2_below(tl.max(tl.abs(q.to(tl.float32)), 1)) * 2.0**-14
    return (q / unit[:, None]).to(tl.float16), unit[:, None]


@triton.jit
def _end_turn(
    turn: tl.tensor, is_finite: tl.tensor, rows: tl.tensor, tokens: tl.tensor, SIZES: tl.constexpr
) -> tl.tuple:
    """The rows that may be stored, with the others moved out of the block; and whose turn is next."""
    first_token = queries_at(tl.full([], 0, tl.int32), tokens, SIZES)[0]
    last_token = min(queries_at(tl.full([], SIZES.rows - 1, tl.int32), tokens, SIZES)[0], tokens - 1)
    done_together = (turn == _TOGETHER) & is_finite
    is_ready = as_mask(done_together) | (queries_at(rows, tokens, SIZES)[0] == turn)
    next_turn = tl.where(done_together | (turn == last_token), _TOGETHER, max(turn + 1, first_token))
    return tl.where(is_ready, rows, _NO_ROW), next_turn


# Sizes that change from one serving step to the next must not each compile a variant.
@triton.jit(do_not_specialize=["batch", "pages", "capacity", "window_left", "stride_table_batch"])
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
    workspace_ptr: tl.tensor,  # None with one worker
    scale: tl.tensor,
    v_scale: tl.tensor,
    softcap: tl.tensor,
    window_left: tl.tensor,
    batch: tl.tensor,
    tokens: tl.tensor,
    pages: tl.tensor,
    capacity: tl.tensor,
    q_strides: tl.tuple,  # batch, token, head, channel
    out_strides: tl.tuple,
    stride_k_head: tl.tensor,
    stride_v_head: tl.tensor,
    stride_lens: tl.tensor,
    stride_table_batch: tl.tensor,
    stride_table_page: tl.tensor,
    stride_slopes: tl.tensor,
    stride_sinks: tl.tensor,
    K_STRIDES: tl.constexpr,  # page, slot, channel, and chunk of K_CHUNK channels
    V_STRIDES: tl.constexpr,  # page, slot, channel
    K_CHUNK: tl.constexpr,
    V_WIDTH: tl.constexpr,  # 2 reads fp8 in pairs: the hardware transposes only 16-bit elements
    SEVERAL_TOKENS: tl.constexpr,
    FP8: tl.constexpr,
    HAS_FP8_CAST: tl.constexpr,
    SIZES: tl.constexpr,  # plan.Sizes
    EARLY: tl.constexpr,
) -> None:
    worker, kv_head = tl.program_id(1), (tl.program_id(0) % SIZES.kv_heads).to(tl.int64)
    rows = tl.arange(0, SIZES.rows)
    token, heads, is_query = queries_at(rows, tokens, SIZES)
    dims = tl.arange(0, SIZES.dim).to(tl.int64)[None, :]
    v_dims = tl.arange(0, SIZES.dim // V_WIDTH).to(tl.int64)[None, :]
    has_dim, has_v_dim = dims < SIZES.head_dim, v_dims < SIZES.head_dim // V_WIDTH
    q_ptr += token.to(tl.int64)[:, None] * q_strides[1] + heads[:, None] * q_strides[2] + dims * q_strides[3]
    k_ptr += kv_head * stride_k_head + dims % K_CHUNK * K_STRIDES[2] + dims // K_CHUNK * K_STRIDES[3]
    v_ptr += kv_head * stride_v_head
    if V_WIDTH == 2:
        v_ptr = v_ptr.to(tl.pointer_type(tl.uint16))
    v_ptr += v_dims * V_STRIDES[2]

    wait_for_previous(EARLY)
    if k_scale_ptr is not None:
        scale *= load_scale(k_scale_ptr)
    if v_scale_ptr is not None:
        v_scale *= load_scale(v_scale_ptr)
    if slopes_ptr is not None:
        slopes = tl.load(slopes_ptr + heads * stride_slopes).to(tl.float32)[:, None] * LOG2_E
    results = out_ptr, out_strides, lse_ptr, sinks_ptr, stride_sinks, v_scale, batch, tokens

    reach = None if window_left is None else window_left + tokens
    first_sequence = tl.program_id(2).to(tl.int64) * SIZES.batch
    sequences = first_sequence + tl.arange(0, SIZES.batch)
    lengths = tl.load(lens_ptr + sequences * stride_lens, mask=sequences < batch)
    if workspace_ptr is not None:
        open_counter(workspace_ptr, worker)
    line = tl.where(sequences < batch, visible_keys(lengths, capacity, reach, SIZES.keys)[3], 0)
    total = tl.sum(line)
    workers = busy_workers(total)
    begin, end = share_start(worker, workers, total), share_start(worker + 1, workers, total)
    sequence, start = sequence_at(begin, line)
    sequence += first_sequence

    counter_in_use = False
    turn = tl.full([], _TOGETHER, tl.int32)  # or the one token whose turn it is
    while start < end:
        length = tl.load(lens_ptr + sequence * stride_lens)
        length, first_key, end_key, tiles = visible_keys(length, capacity, reach, SIZES.keys)
        first_tile = first_key // SIZES.keys + max(begin - start, 0)
        end_tile = first_key // SIZES.keys + min(end - start, tiles)
        if SEVERAL_TOKENS and turn != _TOGETHER:
            end_key = min(end_key, length - tokens + turn + 1)
            if window_left is not None:
                first_key = max(first_key, length - tokens + turn - window_left)
        position = (length - tokens + token)[:, None]
        table = table_ptr + sequence * stride_table_batch, stride_table_page
        q = tl.load(q_ptr + sequence * q_strides[0], mask=is_query[:, None] & has_dim, other=0.0)
        row_scale = scale
        if FP8 is not None and q.dtype == tl.bfloat16:  # fp8 becomes fp16 in one instruction, but not bf16
            q, unit = _as_fp16(q)
            row_scale = scale * unit

        row_max = tl.full([SIZES.rows], float("-inf"), tl.float32)
        sums = tl.full([SIZES.rows, SIZES.keys], 0.0, tl.float32)  # summed once: that takes all warps
        acc = tl.full([SIZES.rows, SIZES.dim // V_WIDTH], 0.0, tl.float32)
        odd_acc = acc
        for tile in range(first_tile, end_tile):
            keys = tile * SIZES.keys + tl.arange(0, SIZES.keys)
            page = find_pages(table, tile * SIZES.keys, end_key, SIZES)
            stored = (page >= 0) & (page < pages) & (keys < end_key)
            if window_left is not None:
                stored &= keys >= first_key
            page = page.to(tl.int64)[:, None]
            slot = (keys.to(tl.uint32) % SIZES.page_size).to(tl.int64)[:, None]
            k = tl.load(k_ptr + (page * K_STRIDES[0] + slot * K_STRIDES[1]), stored[:, None] & has_dim, 0)
            v = tl.load(v_ptr + (page * V_STRIDES[0] + slot * V_STRIDES[1]), stored[:, None] & has_v_dim, 0)

            scores = dot(q, tl.trans(widen(k, q.dtype, FP8, HAS_FP8_CAST)), None)
            if softcap is None:
                scores *= row_scale * LOG2_E
            else:
                scores = tanh(scores * (row_scale / softcap)) * (softcap * LOG2_E)
            if slopes_ptr is not None:
                scores -= slopes * (position - keys[None, :])
            visible = stored[None, :]
            if SEVERAL_TOKENS:
                visible &= keys[None, :] <= position
                if window_left is not None:
                    visible &= keys[None, :] >= position - window_left
            scores = tl.where(visible, scores, float("-inf"))
            weights, rescale, row_max, _ = softmax_step(scores, row_max, 0.0, BASE_2=True)
            sums = sums * rescale[:, None] + weights
            weights = weights.to(q.dtype)
            acc = dot(weights, widen(v, q.dtype, FP8, HAS_FP8_CAST), acc * rescale[:, None])
            if V_WIDTH == 2:
                odd_acc = dot(weights, widen(v >> 8, q.dtype, FP8, HAS_FP8_CAST), odd_acc * rescale[:, None])

        state = (tl.interleave(acc, odd_acc) if V_WIDTH == 2 else acc), row_max, tl.sum(sums, 1)
        ready_rows = rows
        if SEVERAL_TOKENS:
            ready_rows, turn = _end_turn(turn, all_finite(state[0]), rows, tokens, SIZES)
        if workspace_ptr is None or (start >= begin and start + tiles <= end):
            write(state, ready_rows, dims, sequence, results, SIZES)
        else:
            sharers = worker_at(start, workers, total), worker_at(start + tiles - 1, workers, total)
            leave(workspace_ptr, sharers[0], worker - sharers[0], state, ready_rows, dims, SIZES)
            if turn == _TOGETHER:
                counter_in_use = hand_in(workspace_ptr, sharers, sequence, results, SIZES)
        if turn == _TOGETHER:
            sequence, start = sequence + 1, start + tiles
    if workspace_ptr is not None and not counter_in_use:
        close_counter(workspace_ptr, worker)
