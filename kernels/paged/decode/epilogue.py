"""The decoder's packed GQA rows, and its epilogue: sinks, normalisation, and the output's stores."""

from typing import NamedTuple

import triton
import triton.language as tl

from kcli.kernels.common.softmax import LN_2, LOG2_E, SoftmaxState, softmax_finish, softmax_step
from kcli.kernels.paged.cache import TokenStrides

NO_ROW = tl.constexpr(1 << 30)  # stands for a row that is not to be stored


class Output(NamedTuple):
    """What the epilogue needs."""

    out_ptr: tl.tensor
    strides: TokenStrides
    lse_ptr: tl.tensor  # [H, B·T], contiguous; or None
    sinks_ptr: tl.tensor  # or None
    stride_sinks: tl.tensor
    v_scale: tl.tensor
    batch: tl.tensor
    tokens: tl.tensor


class Queries(NamedTuple):
    token: tl.tensor
    head: tl.tensor
    exists: tl.tensor


@triton.jit
def queries_at(rows: tl.tensor, tokens: tl.tensor, SIZES: tl.constexpr) -> Queries:
    """Unpack rows of this CTA's query block. A KV head's rows are token · group + head in the group."""
    packed = rows + tl.program_id(0) // SIZES.kv_heads * SIZES.block_m
    head = tl.program_id(0) % SIZES.kv_heads * SIZES.group + packed % SIZES.group
    return Queries(packed // SIZES.group, head.to(tl.int64), packed < tokens * SIZES.group)


@triton.jit
def store_output(
    state: SoftmaxState,
    rows: tl.tensor,
    dims: tl.tensor,
    sequence: tl.tensor,
    output: Output,
    SIZES: tl.constexpr,
) -> None:
    """`rows` and `dims` say what the state's elements are."""
    acc, row_max, row_sum = state
    token, head, exists = queries_at(rows, output.tokens, SIZES)
    if output.sinks_ptr is not None:
        sinks = tl.load(output.sinks_ptr + head * output.stride_sinks).to(tl.float32) * LOG2_E
        _, rescale, row_max, row_sum = softmax_step(sinks[:, None], row_max, row_sum, BASE_2=True)
        acc *= rescale[:, None]
    normaliser, lse = softmax_finish(row_max, row_sum, BASE_2=True)
    strides = output.strides
    out_ptrs = output.out_ptr + (
        sequence * strides.batch + token.to(tl.int64) * strides.token + head * strides.head
    )
    out = acc * (normaliser * output.v_scale)[:, None]
    tl.store(out_ptrs[:, None] + dims * strides.dim, out, mask=exists[:, None] & (dims < SIZES.v_head_dim))
    if output.lse_ptr is not None:
        tl.store(
            output.lse_ptr + (head * output.batch + sequence) * output.tokens + token, lse * LN_2, exists
        )
