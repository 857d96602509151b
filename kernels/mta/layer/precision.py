"""Products of fp32 scores with 16-bit weights, on the tensor cores.

The softmax turns a score's absolute error into a relative one, so scores stay in fp32 until then, as in fused
attention. For a product they are split into narrower parts that add up to them: three in bf16, or two in TF32
beside fp16 weights, since fp16 lacks the range.

A part is cut off with a bit mask, since converting single values runs at a quarter of that rate or less.
"""

import triton
import triton.language as tl

from kcli.kernels.common.numerics import dot


@triton.jit
def bf16_parts(x: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """From the smallest to the largest. Each holds 8 bits."""
    parts: tl.tuple = ()
    for _ in tl.static_range(COUNT - 1):
        high = (x.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
        parts, x = (high.to(tl.bfloat16),) + parts, x - high
    return (x.to(tl.bfloat16),) + parts


@triton.jit
def _to_tf32(x: tl.tensor) -> tl.tensor:
    return ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def split(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """The parts of x for an MMA with an operand of this dtype, from the smallest to the largest."""
    if x.dtype == DTYPE:
        parts: tl.tuple = (x,)
    elif tl.bfloat16 == DTYPE:
        parts = bf16_parts(x, 3)
    else:
        high = _to_tf32(x)
        parts = (x - high, high)
    return parts


@triton.jit
def narrowed(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """One rounded part, which is as precise as the other operand."""
    return _to_tf32(x) if x.dtype != DTYPE and tl.float16 == DTYPE else x.to(DTYPE)


@triton.jit
def dot_parts(factor: tl.tensor, parts: tl.tuple, acc: tl.tensor) -> tl.tensor:
    """acc + factor · Σ parts. `acc` may be None."""
    for index in tl.static_range(len(parts)):
        if factor.dtype == parts[index].dtype:
            acc = dot(factor, parts[index], acc)
        else:
            acc = tl.dot(factor.to(tl.float32), parts[index], acc, input_precision="tf32")
    return acc


@triton.jit
def dot_parts_each(factors: tl.tuple, parts: tl.tuple, accs: tl.tuple) -> tl.tuple:
    """`dot_parts` for each factor and its accumulator."""
    added: tl.tuple = ()
    for index in tl.static_range(len(factors)):
        added = added + (dot_parts(factors[index], parts, accs[index]),)
    return added
