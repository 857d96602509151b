"""Q, as the first factors of Q·Kᵀ, in pieces of a power of two channels.

The latent channels lie in registers, but for a tail, for which none are left. That and the rotary ones lie in
shared memory.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from kcli.kernels.common.fp8 import fp16_unit
from kcli.kernels.common.hopper.hints import computed_now
from kcli.kernels.common.hopper.layouts import accumulator, axes
from kcli.kernels.common.softmax import LOG2_E
from kcli.kernels.paged.mla.call import Call, load_q, with_kv_scale
from kcli.kernels.paged.mla.hopper.buffers import SIDE, TAIL, Buffers
from kcli.kernels.paged.mla.spans import Span
from kcli.kernels.runtime.compat import thread_barrier

SCORES = gl.constexpr(accumulator(SIDE.value))
BY_ROW = gl.constexpr(gl.SliceLayout(1, SCORES.value))
_OPERAND = gl.constexpr(gl.DotOperandLayout(0, SCORES.value, 2))


@gluon.jit
def _load(
    first: gl.tensor,
    COLUMNS: gl.constexpr,
    ROTARY: gl.constexpr,
    unit: gl.tensor,
    span: Span,
    call: Call,
    SIZES: gl.constexpr,
) -> gl.tensor:
    """With a `unit`, divided by that and as fp16."""
    rows, dims = axes(SIDE, COLUMNS, _OPERAND)
    piece = load_q(call, span.sequence, rows, first + dims, ROTARY, SIZES)
    return piece if unit is None else computed_now((piece * (1 / unit)).to(gl.float16))


@gluon.jit
def _fp16_unit(span: Span, call: Call, SIZES: gl.constexpr) -> gl.tensor:
    """In a pass of its own, since Q in both dtypes would not fit the registers."""
    unit = fp16_unit(_load(0, SIDE, True, None, span, call, SIZES))
    return gl.maximum(unit, fp16_unit(_load(0, SIZES.block_dv, False, None, span, call, SIZES)))


@gluon.jit
def _pieces(unit: gl.tensor, span: Span, call: Call, buffers: Buffers, SIZES: gl.constexpr) -> gl.tuple:
    LAST: gl.constexpr = SIZES.block_dv - SIDE
    rotary = _load(0, SIDE, True, unit, span, call, SIZES)
    tail = _load(LAST + 3 * TAIL, TAIL, False, unit, span, call, SIZES)
    pieces: gl.tuple = ()
    for first in gl.static_range(0, LAST, SIDE):
        pieces += (_load(first, SIDE, False, unit, span, call, SIZES),)
    pieces += (_load(LAST, 2 * TAIL, False, unit, span, call, SIZES),)
    pieces += (_load(LAST + 2 * TAIL, TAIL, False, unit, span, call, SIZES),)
    buffers.q_rotary.store(rotary)
    buffers.q_tail.store(tail)
    fence_async_shared()
    thread_barrier()
    return pieces


@gluon.jit
def load_queries(span: Span, call: Call, buffers: Buffers, SIZES: gl.constexpr) -> gl.tuple:
    """Returns the pieces in registers, and what the products must be scaled by."""
    scale = with_kv_scale(call.scale * LOG2_E, call)
    if call.pointers.q.dtype.element_ty == buffers.latents.dtype:
        return _pieces(None, span, call, buffers, SIZES), scale
    else:  # see `fp8.as_fp16`
        unit = _fp16_unit(span, call, SIZES)
        by_row = gl.convert_layout(gl.max(unit, 1), BY_ROW, assert_trivial=True)
        return _pieces(unit, span, call, buffers, SIZES), scale * by_row[:, None]
