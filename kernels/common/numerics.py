"""Device functions for softmax and matrix products."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """One multiply and one special-function instruction; `tl.exp` adds three for subnormal results."""
    return tl.exp2(x * LOG2_E)


@triton.jit
def power_of_2_below(x: tl.tensor) -> tl.tensor:
    """Of a positive fp32 number, and at least 2⁻¹⁰⁰. Dividing by it is exact."""
    return (tl.maximum(x, 2.0**-100).to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """acc + a·b on the tensor cores. fp32 operands take three TF32 products, to keep their precision."""
    return tl.dot(a, b, acc, input_precision="tf32x3")


@triton.jit
def all_finite(tile: tl.tensor) -> tl.tensor:
    """It may also fail where the values are so large that their sum overflows."""
    return tl.abs(tl.sum(tile)) < float("inf")


@triton.jit
def finite_max(row_max: tl.tensor) -> tl.tensor:
    """What to subtract from a row's scores: −inf − (−inf) would be NaN."""
    return tl.where(row_max == float("-inf"), 0.0, row_max)


@triton.jit
def softmax_step(
    scores: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    BASE_2: tl.constexpr = False,
    scale: tl.tensor = 1.0,
) -> tl.tuple:
    """Fold a tile [rows, keys] into an online softmax that starts from max −inf and sum 0.

    A `scale` that is not negative multiplies the scores for free, in the instruction that shifts them.
    Returns the tile's unnormalised weights, the factor for earlier weights, and the new max and sum.
    """
    new_max = tl.maximum(row_max, tl.max(scores, axis=1) * scale)
    shift = finite_max(new_max)
    power: tl.constexpr = 1.0 if BASE_2 else LOG2_E
    weights = tl.exp2((scores * scale - shift[:, None]) * power)
    rescale = tl.exp2((row_max - shift) * power)
    return weights, rescale, new_max, row_sum * rescale + tl.sum(weights, axis=1)


@triton.jit
def softmax_finish(row_max: tl.tensor, row_sum: tl.tensor, BASE_2: tl.constexpr = False) -> tl.tuple:
    """The factor that normalises the weights, and the log-sum-exp, which is −inf for an empty row."""
    row_sum = tl.where(row_sum == 0.0, 1.0, row_sum)
    return 1.0 / row_sum, row_max + (tl.log2(row_sum) if BASE_2 else tl.log(row_sum))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """To fp32's precision. The hardware's has 11 bits, and the interpreter lacks libdevice's."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    decay = exp(-2 * tl.abs(x))
    return tl.where(square < 1 / 16, series, tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay))


@triton.jit
def as_mask(condition: tl.tensor) -> tl.tensor:
    """A scalar comparison that may be broadcast: Triton 3.9's interpreter types it as its operands."""
    return tl.full([], True, tl.int1) & condition
