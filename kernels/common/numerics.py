"""Matrix products and elementwise functions, with the precision that each keeps."""

import triton
import triton.language as tl

from kcli.kernels.common.softmax import exp


@triton.jit
def power_of_2_below(x: tl.tensor) -> tl.tensor:
    """Round a positive fp32 number down to a power of two, at least 2⁻¹⁰⁰. Dividing by that is exact."""
    return (tl.maximum(x, 2.0**-100).to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """acc + a·b on the tensor cores. fp32 operands take three TF32 products, to keep their precision."""
    return tl.dot(a, b, acc, input_precision="tf32x3")


@triton.jit
def split_hi_lo(x: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    high = x.to(dtype)
    return high, (x - high.to(tl.float32)).to(dtype)


@triton.jit
def is_within(x: tl.tensor, end: tl.tensor) -> tl.tensor:
    """0 ≤ x < end, in one comparison. `end` must not be negative."""
    return x.to(tl.uint32) < tl.cast(end, tl.uint32)


@triton.jit
def all_finite(tile: tl.tensor) -> tl.tensor:
    """False also for finite values whose sum overflows."""
    return tl.abs(tl.sum(tile)) < float("inf")


@triton.jit
def zero_unless_finite(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) < float("inf"), x, 0.0).to(x.dtype)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Accurate to fp32. `tanh.approx` has 11 bits, and the interpreter lacks libdevice."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    decay = exp(-2 * tl.abs(x))
    return tl.where(square < 1 / 16, series, tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay))


@triton.jit
def approximate_tanh(x: tl.tensor) -> tl.tensor:
    """One instruction, as accurate as fp16."""
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
