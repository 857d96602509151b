"""Paged decoding in one launch, balanced on the device.

Grid axis 0 picks a KV head and a block of the queries that share it. They are the rows of a tensor-core
product, so each K and V tile is read once for all of them. Axis 1 picks a worker, which takes an equal share
of the batch's tiles (shares.py): the end of one sequence, whole ones, and the start of another. The last
worker to finish a shared sequence joins its pieces (pieces.py).

A tile is a run of positions, each looked up in the table, so it spans pages of any size.
An option that is not used is None, and compiles to nothing.
"""

import triton
import triton.language as tl

from kcli.kernels.common.fp8 import from_fp8
from kcli.kernels.common.numerics import LN_2, LOG2_E, dot, softmax_finish, softmax_step, tanh
from kcli.kernels.common.overlap import wait_for_previous
from kcli.kernels.decode.pieces import arrive, close_counter, join, leave, open_counter, team_of
from kcli.kernels.decode.shares import count_workers, sequence_at, share_start, visible_keys, worker_at


@triton.jit
def _queries(rows: tl.tensor, tokens: tl.tensor, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr) -> tl.tuple:
    """The token and head of these rows of the program's block, and whether they are queries."""
    rows += tl.program_id(0) // KV_HEADS * BLOCK_ROWS
    heads = tl.program_id(0) % KV_HEADS * GROUP + rows % GROUP
    return rows // GROUP, heads.to(tl.int64), rows < tokens * GROUP


@triton.jit
def _as_fp16(q: tl.tensor) -> tl.tuple:
    """bf16 rows, each divided by a power of two that brings it into fp16's range; and those powers."""
    peak = tl.maximum(tl.max(tl.abs(q.to(tl.float32)), 1), 2.0**-100)
    unit = (peak.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) * 2.0**-14
    return (q / unit[:, None]).to(tl.float16), unit[:, None]


@triton.jit
def _write(state: tl.tuple, queries: tl.tuple, dims: tl.tensor, sequence: tl.tensor, results: tl.tuple, HEAD_DIM: tl.constexpr) -> None:
    """Finish an online softmax into the output and the log-sum-exp."""
    acc, row_max, row_sum = state
    token, heads, is_query = queries
    out_ptr, out_strides, lse_ptr, sinks_ptr, stride_sinks, v_scale, batch, tokens = results
    if sinks_ptr is not None:
        sinks = tl.load(sinks_ptr + heads * stride_sinks).to(tl.float32) * LOG2_E
        _, rescale, row_max, row_sum = softmax_step(sinks[:, None], row_max, row_sum, BASE_2=True)
        acc *= rescale[:, None]
    normaliser, lse = softmax_finish(row_max, row_sum, BASE_2=True)
    out_ptr += sequence * out_strides[0] + token.to(tl.int64) * out_strides[1] + heads * out_strides[2]
    out = acc * (normaliser * v_scale)[:, None]
    tl.store(out_ptr[:, None] + dims * out_strides[3], out, mask=is_query[:, None] & (dims < HEAD_DIM))
    if lse_ptr is not None:
        tl.store(lse_ptr + (heads * batch + sequence) * tokens + token, lse * LN_2, mask=is_query)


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
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    SEVERAL_TOKENS: tl.constexpr,
    FP8: tl.constexpr,
    HAS_FP8_CAST: tl.constexpr,
    STATE_ROWS: tl.constexpr,  # BLOCK_ROWS without the padding that a product needs
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_BATCH: tl.constexpr,
    BLOCK_PIECES: tl.constexpr,
    JOIN_COST: tl.constexpr,
    LEAST_SHARE: tl.constexpr,
    PAIRED: tl.constexpr,
    RUN: tl.constexpr,
    THREADS: tl.constexpr,
    GUESS: tl.constexpr,
    HOIST: tl.constexpr,
    MOST_PIECES: tl.constexpr,
    TEAM: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    worker = tl.program_id(1)
    kv_head = (tl.program_id(0) % KV_HEADS).to(tl.int64)
    token, heads, is_query = _queries(tl.arange(0, BLOCK_ROWS), tokens, KV_HEADS, GROUP, BLOCK_ROWS)
    dims = tl.arange(0, BLOCK_DIM).to(tl.int64)[None, :]
    q_ptr += token.to(tl.int64)[:, None] * q_strides[1] + heads[:, None] * q_strides[2] + dims * q_strides[3]
    k_ptr += kv_head * stride_k_head + dims % K_CHUNK * K_STRIDES[2] + dims // K_CHUNK * K_STRIDES[3]
    v_ptr += kv_head * stride_v_head
    WIDTH: tl.constexpr = 2 if PAIRED else 1
    v_dims = tl.arange(0, BLOCK_DIM // WIDTH).to(tl.int64)[None, :]
    if PAIRED:
        v_ptr = v_ptr.to(tl.pointer_type(tl.uint16))
    v_ptr += v_dims * V_STRIDES[2]

    wait_for_previous(EARLY)
    if k_scale_ptr is not None:
        scale *= tl.load(k_scale_ptr).to(tl.float32)
    if v_scale_ptr is not None:
        v_scale *= tl.load(v_scale_ptr).to(tl.float32)
    if slopes_ptr is not None:
        slopes = tl.load(slopes_ptr + heads * stride_slopes).to(tl.float32)[:, None] * LOG2_E
    results = out_ptr, out_strides, lse_ptr, sinks_ptr, stride_sinks, v_scale, batch, tokens

    reach = None if window_left is None else window_left + tokens
    sequences = tl.program_id(2).to(tl.int64) * BLOCK_BATCH + tl.arange(0, BLOCK_BATCH)
    lengths = tl.load(lens_ptr + sequences * stride_lens, mask=sequences < batch)
    if workspace_ptr is not None:
        open_counter(workspace_ptr, worker)
    if GUESS:
        scaled = worker * batch
        likely = (scaled // tl.num_programs(1) % batch).to(tl.int64)
        guess = (scaled % tl.num_programs(1)) * (capacity // PAGE_SIZE) // tl.num_programs(1) + tl.arange(0, 32)
        tl.load(table_ptr + likely * stride_table_batch + guess * stride_table_page, guess < capacity // PAGE_SIZE, volatile=True)
        if GUESS == 2:
            tl.load(q_ptr + likely * q_strides[0], mask=is_query[:, None] & (dims < HEAD_DIM), volatile=True)
    line = tl.where(sequences < batch, visible_keys(lengths, capacity, reach, BLOCK_KEYS)[3], 0)
    total = tl.sum(line)
    workers = count_workers(total, tl.max(line), JOIN_COST, LEAST_SHARE)
    begin, end = share_start(worker, workers, total), share_start(worker + 1, workers, total)
    sequence, start = sequence_at(begin, line)
    sequence += tl.program_id(2).to(tl.int64) * BLOCK_BATCH

    counter_in_use = False
    while start < end:
        length = tl.load(lens_ptr + sequence * stride_lens)
        length, first_key, end_key, tiles = visible_keys(length, capacity, reach, BLOCK_KEYS)
        position = (length - tokens + token)[:, None]
        first_tile = first_key // BLOCK_KEYS + max(begin - start, 0)
        end_tile = first_key // BLOCK_KEYS + min(end - start, tiles)
        q = tl.load(q_ptr + sequence * q_strides[0], mask=is_query[:, None] & (dims < HEAD_DIM), other=0.0)
        if HOIST:
            first_worker = worker_at(start, workers, total)
            pieces = worker_at(start + tiles - 1, workers, total) - first_worker + 1
        row_scale = scale
        if FP8 is not None and q.dtype == tl.bfloat16:  # fp8 becomes fp16 in one instruction, but not bf16
            q, unit = _as_fp16(q)
            row_scale = scale * unit

        row_max = tl.full([BLOCK_ROWS], float("-inf"), tl.float32)
        sums = tl.zeros([BLOCK_ROWS, BLOCK_KEYS], tl.float32)
        acc = tl.zeros([BLOCK_ROWS, BLOCK_DIM // WIDTH], tl.float32)
        odd = acc
        for tile in range(first_tile, end_tile):
            keys = tile * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)
            in_range = keys < end_key
            if window_left is not None:
                in_range &= keys >= first_key
            column, slot = keys.to(tl.uint32) // PAGE_SIZE, keys.to(tl.uint32) % PAGE_SIZE
            entries = sequence * stride_table_batch + column.to(tl.int64) * stride_table_page
            if RUN:
                page = tl.zeros([BLOCK_KEYS], table_ptr.dtype.element_ty)
                for offset in tl.static_range(0, BLOCK_KEYS, RUN):
                    key = tile * BLOCK_KEYS + offset
                    entry = tl.load(table_ptr + sequence * stride_table_batch + (key.to(tl.uint32) // PAGE_SIZE).to(tl.int64) * stride_table_page, key < end_key, -1)
                    page = tl.where(tl.arange(0, BLOCK_KEYS) >= offset, entry, page)
                stored = (page >= 0) & (page < pages) & in_range
            else:
                page = tl.load(table_ptr + entries, mask=in_range, other=-1)
                stored = (page >= 0) & (page < pages)
            page, slot = page.to(tl.int64)[:, None], slot.to(tl.int64)[:, None]
            mask = stored[:, None] & (dims < HEAD_DIM)
            k = tl.load(k_ptr + (page * K_STRIDES[0] + slot * K_STRIDES[1]), mask=mask, other=0)
            v = tl.load(v_ptr + (page * (V_STRIDES[0] // WIDTH) + slot * (V_STRIDES[1] // WIDTH)), mask=stored[:, None] & (v_dims < HEAD_DIM // WIDTH), other=0)
            if PAIRED:
                v_odd = from_fp8((v >> 8).to(tl.uint8), FP8, HAS_FP8_CAST).to(q.dtype)
                v = v.to(tl.uint8)
            if FP8 is not None:
                k, v = from_fp8(k, FP8, HAS_FP8_CAST).to(q.dtype), from_fp8(v, FP8, HAS_FP8_CAST).to(q.dtype)

            scores = dot(q, tl.trans(k), None)
            if softcap is None:
                scores *= row_scale * LOG2_E
            else:
                scores = tanh(scores * (row_scale / softcap)) * (softcap * LOG2_E)
            visible = stored[None, :]
            if slopes_ptr is not None:
                scores -= slopes * (position - keys[None, :])
            if SEVERAL_TOKENS:
                visible &= keys[None, :] <= position
                if window_left is not None:
                    visible &= keys[None, :] >= position - window_left
            scores = tl.where(visible, scores, float("-inf"))
            weights, rescale, row_max, _ = softmax_step(scores, row_max, 0.0, BASE_2=True)
            sums = sums * rescale[:, None] + weights
            acc = dot(weights.to(v.dtype), v, acc * rescale[:, None])
            if PAIRED:
                odd = dot(weights.to(v.dtype), v_odd, odd * rescale[:, None])
        row_sum = tl.sum(sums, 1)
        if PAIRED:
            acc = tl.interleave(acc, odd)

        if workspace_ptr is None or (start >= begin and start + tiles <= end):
            _write((acc, row_max, row_sum), (token, heads, is_query), dims, sequence, results, HEAD_DIM)
        else:
            if not HOIST:
                first_worker = worker_at(start, workers, total)
                pieces = worker_at(start + tiles - 1, workers, total) - first_worker + 1
            piece = worker - first_worker
            leave(workspace_ptr, first_worker, piece, (acc, row_max, row_sum), tl.arange(0, BLOCK_ROWS), dims, STATE_ROWS, BLOCK_DIM)
            leader, count, teams = team_of(piece, pieces, MOST_PIECES, TEAM)
            counter_in_use = piece == leader or (piece == 1 and teams > 1)
            counter, step = first_worker + leader, 1
            is_last = arrive(workspace_ptr, counter) == count
            while is_last:
                close_counter(workspace_ptr, counter)
                state, rows, channels = join(workspace_ptr, first_worker, leader, count, step, STATE_ROWS, BLOCK_DIM, BLOCK_PIECES, THREADS)
                if teams == 1:
                    _write(state, _queries(rows, tokens, KV_HEADS, GROUP, BLOCK_ROWS), channels, sequence, results, HEAD_DIM)
                    is_last = False
                else:
                    tl.debug_barrier()
                    leave(workspace_ptr, first_worker, leader, state, rows, channels, STATE_ROWS, BLOCK_DIM)
                    counter, leader, count, step, teams = first_worker + 1, 0, teams, TEAM, 1
                    is_last = arrive(workspace_ptr, counter) == count
        sequence, start = sequence + 1, start + tiles
    if workspace_ptr is not None and not counter_in_use:
        close_counter(workspace_ptr, worker)
