"""Block-sparse attention: a CTA owns one block of 64 queries, and keeps one online softmax for all they see.

It gathers its queries, and loads K and V by TMA: first its route, then the tail, the context and the other
blocks' summaries. It scatters the result to the queries' original positions. CTAs run head by head and in
block order, so concurrent ones read much the same keys, and find them in L2.
"""

import triton
import triton.language as tl

from kcli.kernels.common.numerics import dot
from kcli.kernels.common.softmax import SoftmaxState, softmax_finish, softmax_step
from kcli.kernels.runtime.compat import as_mask
from kcli.kernels.video.layout import BLOCK, Strides, rows_at
from kcli.kernels.video.sparse.route import block_ids


@triton.jit
def _in_registers(q: tl.tensor) -> tl.tensor:
    """q · I. An MMA's result stays in registers, while a loaded tile is reread from shared memory."""
    if q.dtype != tl.float32:
        dims = tl.arange(0, q.shape[1])
        q = tl.dot(q, (dims[:, None] == dims[None, :]).to(q.dtype)).to(q.dtype)
    return q


@triton.jit
def _attend_tile(
    q: tl.tensor,
    keys: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    row: tl.tensor,
    scale_log2: tl.tensor,
    bias: tl.tensor,  # or None
    state: SoftmaxState,
) -> SoftmaxState:
    acc, row_max, row_sum = state
    k = keys.load([row, 0])
    scores = dot(q, tl.trans(k), tl.zeros([BLOCK, k.shape[0]], tl.float32))
    if bias is None:
        weights, rescale, row_max, row_sum = softmax_step(scores, row_max, row_sum, True, scale_log2)
    else:
        weights, rescale, row_max, row_sum = softmax_step(
            scores * scale_log2 + bias[None, :], row_max, row_sum, True
        )
    return SoftmaxState(
        dot(weights.to(q.dtype), values.load([row, 0]), acc * rescale[:, None]), row_max, row_sum
    )


@triton.jit(do_not_specialize=["heads", "video_len", "tokens", "length"])
def sparse_kernel(
    q_ptr: tl.tensor,
    out_ptr: tl.tensor,
    perm_ptr: tl.tensor,
    keys: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    kv_indices_ptr: tl.tensor,
    kv_counts_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    q_strides: Strides,
    out_strides: Strides,
    heads: tl.tensor,
    video_len: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    scale_log2: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    blocks, token_blocks = video_len // BLOCK, tl.cdiv(tokens, BLOCK)
    summary_blocks = tl.cdiv(blocks, BLOCK)
    # Last block first: tail and context queries see every key, and must not be the last to start.
    head, block = tl.program_id(0) // token_blocks, token_blocks - 1 - tl.program_id(0) % token_blocks
    first_row = head * (token_blocks + summary_blocks) * BLOCK
    head = head.to(tl.int64)
    is_routed, route_row = block < blocks, head * blocks + block
    ids, exists = block_ids(perm_ptr, head, block, video_len, tokens)
    q = _in_registers(tl.load(rows_at(q_ptr, q_strides, heads, head, ids, HEAD_DIM), exists, 0.0))

    state = SoftmaxState(
        tl.zeros([BLOCK, HEAD_DIM], tl.float32),
        tl.full([BLOCK], float("-inf"), tl.float32),
        tl.zeros([BLOCK], tl.float32),
    )
    kv_indices_ptr += route_row * length
    kv_count = tl.load(kv_counts_ptr + route_row, is_routed, blocks)
    # Load the index an iteration ahead. Otherwise it takes pipeline stages that should prefetch K and V.
    next_block = tl.load(kv_indices_ptr, is_routed & (kv_count > 0), 0)
    for step in range(1, kv_count + 1):
        row = first_row + next_block * BLOCK
        next_block = tl.load(kv_indices_ptr + step, is_routed & (step < kv_count), step)
        for offset in tl.static_range(0, BLOCK, BLOCK_N):
            state = _attend_tile(q, keys, values, row + offset, scale_log2, None, state)

    bias_ptr += (route_row * summary_blocks - token_blocks) * BLOCK
    for start in range(
        blocks * BLOCK, (token_blocks + tl.where(is_routed, summary_blocks, 0)) * BLOCK, BLOCK_N
    ):
        positions = start + tl.arange(0, BLOCK_N)
        bias = tl.load(bias_ptr + positions, as_mask(start >= token_blocks * BLOCK), float("-inf"))
        bias = tl.where(positions < tokens, 0.0, bias)
        row = first_row + start
        state = _attend_tile(q, keys, values, row, scale_log2, bias, state)

    normaliser, _ = softmax_finish(state.row_max, state.row_sum, BASE_2=True)
    tl.store(
        rows_at(out_ptr, out_strides, heads, head, ids, HEAD_DIM), state.acc * normaliser[:, None], exists
    )
