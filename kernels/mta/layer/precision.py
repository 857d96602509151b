"""Products of fp32 scores with 16-bit weights, on the tensor cores.

The softmax turns a score's absolute error into a relative one, so scores stay in fp32 until then, as in fused
attention. For a product they are split into narrower parts that add up to them: three in bf16, or two in TF32
beside fp16 weights, since fp16 lacks the range.
"""

import triton
import triton.language as tl

from kcli.kernels.common.numerics import dot


@triton.jit
def split(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """The parts of x for an MMA with an operand of this dtype, from the smallest to the largest."""
    if x.dtype == DTYPE:
        parts: tl.tuple = (x,)
    elif tl.bfloat16 == DTYPE:
        high = x.to(DTYPE)
        rest = x - high.to(tl.float32)
        middle = rest.to(DTYPE)
        parts = ((rest - middle.to(tl.float32)).to(DTYPE), middle, high)
    else:
        high = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
        parts = (x - high, high)
    return parts


@triton.jit
def dot_parts(factor: tl.tensor, parts: tl.tuple, acc: tl.tensor) -> tl.tensor:
    """acc + factor · Σ parts. `acc` may be None."""
    for index in tl.static_range(len(parts)):
        if factor.dtype == parts[index].dtype:
            acc = dot(factor, parts[index], acc)
        else:  # TF32 holds fp16 exactly
            acc = tl.dot(factor.to(tl.float32), parts[index], acc, input_precision="tf32")
    return acc
