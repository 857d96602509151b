"""Storing a span's result: as the output and the LSE, or as a split's partial."""

import triton
import triton.language as tl

from kcli.kernels.common.softmax import LN_2, SoftmaxState, softmax_finish
from kcli.kernels.paged.decode.epilogue import queries_at
from kcli.kernels.paged.mla.call import Call, row_pointers, with_kv_scale
from kcli.kernels.paged.mla.spans import Span
from kcli.kernels.paged.workspace import partial_at


@triton.jit
def _own_partial(span: Span, call: Call, SIZES: tl.constexpr) -> tl.tuple:
    return partial_at(call.pointers.workspace, span.first_cta, tl.program_id(1) - span.first_cta, SIZES)


@triton.jit
def store_partial(
    out: tl.tensor, rows: tl.tensor, dims: tl.tensor, span: Span, call: Call, SIZES: tl.constexpr
) -> None:
    pointers = _own_partial(span, call, SIZES)[0] + rows[:, None] * SIZES.block_dv + dims
    tl.store(pointers, out, rows[:, None] < SIZES.partial_rows)


@triton.jit
def store_lse(
    lse: tl.tensor, rows: tl.tensor, span: Span, is_partial: tl.tensor, call: Call, SIZES: tl.constexpr
) -> None:
    """From base 2."""
    if call.pointers.workspace is not None and is_partial:
        tl.store(_own_partial(span, call, SIZES)[1] + rows, lse, rows < SIZES.partial_rows)
    elif call.pointers.lse is not None:
        token, head, exists = queries_at(rows, call.tokens, SIZES)
        tl.store(
            call.pointers.lse + (head * call.batch + span.sequence) * call.tokens + token, lse * LN_2, exists
        )


@triton.jit
def as_output(out: tl.tensor, call: Call) -> tl.tensor:
    return (out * with_kv_scale(call.kv_factor, call)).to(call.pointers.out.dtype.element_ty)


@triton.jit
def store_rows(
    out: tl.tensor, rows: tl.tensor, dims: tl.tensor, span: Span, call: Call, SIZES: tl.constexpr
) -> None:
    queries = queries_at(rows, call.tokens, SIZES)
    pointers = row_pointers(call.pointers.out, call.strides.out, span.sequence, queries, dims)
    tl.store(pointers, out, queries.exists[:, None] & (dims < SIZES.v_head_dim))


@triton.jit
def store_state(
    state: SoftmaxState,
    rows: tl.tensor,
    dims: tl.tensor,
    span: Span,
    is_partial: tl.tensor,
    call: Call,
    SIZES: tl.constexpr,
) -> None:
    normaliser, lse = softmax_finish(state.row_max, state.row_sum, BASE_2=True)
    store_lse(lse, rows, span, is_partial, call, SIZES)
    if call.pointers.workspace is not None and is_partial:
        store_partial(state.acc * normaliser[:, None], rows, dims, span, call, SIZES)
    else:
        store_rows(as_output(state.acc * normaliser[:, None], call), rows, dims, span, call, SIZES)
