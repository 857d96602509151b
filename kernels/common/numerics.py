"""Device functions for softmax, matrix products and fp8."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """One multiply and one special-function instruction; `tl.exp` adds three for subnormal results."""
    return tl.exp2(x * LOG2_E)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """acc + a·b on the tensor cores. fp32 operands take three TF32 products, to keep their precision."""
    return tl.dot(a, b, acc, input_precision="tf32x3")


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
def e4m3_bits(x: tl.tensor) -> tl.tensor:
    """fp32 as the bytes of fp8 e4m3, rounded to nearest even and saturated.

    Not a cast, which GPUs before sm_89 lack, and which the interpreter rounds wrongly (1.95 to 1).
    """
    magnitude = tl.minimum(tl.abs(x), 448.0)
    binade = tl.maximum(magnitude, 2.0**-6).to(tl.int32, bitcast=True) & 0x7F800000
    # In a sum with 2²⁰ times the binade, fp32's last place is e4m3's, so the addition does the rounding.
    anchor = (binade + (20 << 23)).to(tl.float32, bitcast=True)
    steps = (magnitude + anchor).to(tl.int32, bitcast=True) & 0xFF
    code = tl.where(x == x, (binade >> 20) - (121 << 3) + steps, 0x7F)
    return (code | (x.to(tl.int32, bitcast=True) >> 24) & 0x80).to(tl.uint8)
