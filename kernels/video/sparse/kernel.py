"""Block-sparse attention: a CTA owns one block of 64 queries, and keeps one online softmax for all they see.

It gathers its queries, and loads K and V by TMA: first its route, then the tail, the context and the other
blocks' summaries. It scatters the result to the queries' original positions. CTAs run head by head and in
block order, so concurrent ones read much the same keys, and find them in L2.
"""

import triton
import triton.language as tl

from kcli.kernels.common.numerics import dot
from kcli.kernels.common.softmax import LN_2, SoftmaxState, empty_state, softmax_finish, softmax_step
from kcli.kernels.runtime.compat import as_mask
from kcli.kernels.video.layout import BLOCK, Strides, ids_at, load_rows, sequence_of, table_width
from kcli.kernels.video.sparse.block_mask import BlockMask, listed_block
from kcli.kernels.video.sparse.pack import packed_rows

UNSPECIALISED = ["heads", "batch_heads", "video_start", "video_len", "tokens", "length"]


@triton.jit
def _in_registers(q: tl.tensor) -> tl.tensor:
    """q · I. An MMA's result stays in registers, while a loaded tile is reread from shared memory."""
    if q.dtype != tl.float32:
        dims = tl.arange(0, q.shape[1])
        q = tl.dot(q, (dims[:, None] == dims[None, :]).to(q.dtype)).to(q.dtype)
    return q


@triton.jit
def attend_tile(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    scale_log2: tl.tensor,
    bias: tl.tensor,  # or None
    state: SoftmaxState,
) -> SoftmaxState:
    acc, row_max, row_sum = state
    scores = dot(q, tl.trans(k), tl.zeros([BLOCK, k.shape[0]], tl.float32))
    if bias is None:
        weights, rescale, row_max, row_sum = softmax_step(scores, row_max, row_sum, True, scale_log2)
    else:
        weights, rescale, row_max, row_sum = softmax_step(scores * scale_log2 + bias, row_max, row_sum, True)
    return SoftmaxState(dot(weights.to(q.dtype), v, acc * rescale[:, None]), row_max, row_sum)


@triton.jit
def output_offsets(
    heads: tl.tensor,
    head: tl.tensor,
    tokens: tl.tensor,
    ids: tl.tensor,
    dims: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    """[ids, dims] in a contiguous [batch, tokens, heads, D]."""
    return ((head // heads * tokens + ids) * heads + head % heads)[:, None] * HEAD_DIM + dims


@triton.jit(do_not_specialize=UNSPECIALISED)
def sparse_kernel(
    q_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,  # or None
    perm_ptr: tl.tensor,
    key_lens_ptr: tl.tensor,  # or None
    mask: BlockMask,
    keys: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    q_strides: Strides,
    heads: tl.tensor,
    batch_heads: tl.tensor,
    video_start: tl.tensor,
    video_len: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    scale_log2: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    first_summary, rows = packed_rows(tokens, video_len)
    token_blocks = first_summary // BLOCK
    # Last block first: tail and context queries see every key, and must not be the last to start.
    head, block = tl.program_id(0) // token_blocks, token_blocks - 1 - tl.program_id(0) % token_blocks
    first_row, head = head * rows, head.to(tl.int64)
    sequence = sequence_of(key_lens_ptr, head // heads, video_start, video_len, tokens)
    ids, exists = ids_at(perm_ptr, head, block * BLOCK + tl.arange(0, BLOCK), sequence)
    dims = tl.arange(0, BLOCK_D)
    q = _in_registers(load_rows(q_ptr, q_strides, heads, head, ids, exists, dims, HEAD_DIM))

    # A block without a route takes every whole block of keys, in order.
    has_route, route_row = block < sequence.video_len // BLOCK, head * (video_len // BLOCK) + block
    blocks = tl.where(has_route, video_len, sequence.key_len) // BLOCK
    shared = tl.load(mask.kv_counts + route_row * 2, has_route, 0)
    count = tl.load(mask.kv_counts + route_row * 2 + 1, has_route, blocks)
    list_ptr, state = mask.kv_indices + route_row * length, empty_state(BLOCK, BLOCK_D)
    # Load the index an iteration ahead. Otherwise it takes pipeline stages that should prefetch K and V.
    next_block = listed_block(list_ptr, 0, shared, length, has_route & (count > 0))
    for step in range(1, count + 1):
        row = first_row + tl.where(has_route, next_block, step - 1) * BLOCK
        next_block = listed_block(list_ptr, step, shared, length, has_route & (step < count))
        for offset in tl.static_range(0, BLOCK, BLOCK_N):
            k, v = keys.load([row + offset, 0]), values.load([row + offset, 0])
            state = attend_tile(q, k, v, scale_log2, None, state)

    bias_ptr = mask.bias + route_row * table_width(video_len // BLOCK) - first_summary
    context_end = tl.cdiv(sequence.key_len, BLOCK_N) * BLOCK_N
    summaries = tl.where(count < blocks, rows - first_summary, 0)
    for start in range(blocks * BLOCK, context_end + summaries, BLOCK_N):
        is_summary = start >= context_end
        first = tl.where(is_summary, start - context_end + first_summary, start)
        positions = first + tl.arange(0, BLOCK_N)
        bias = tl.load(bias_ptr + positions, as_mask(is_summary), float("-inf"))
        bias = tl.where(positions < sequence.key_len, 0.0, bias)
        k, v = keys.load([first_row + first, 0]), values.load([first_row + first, 0])
        state = attend_tile(q, k, v, scale_log2, bias[None, :], state)

    normaliser, lse = softmax_finish(state.row_max, state.row_sum, BASE_2=True)
    out_ptr += output_offsets(heads, head, tokens, ids, dims[None, :], HEAD_DIM)
    tl.store(out_ptr, state.acc * normaliser[:, None], exists[:, None] & (dims < HEAD_DIM)[None, :])
    if lse_ptr is not None:
        tl.store(lse_ptr + head * tokens + ids, lse * LN_2, exists)
