"""Device functions for softmax and matrix products."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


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
def softmax_step(scores: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor) -> tl.tuple:
    """Fold a tile [rows, keys] into an online softmax that starts from max −inf and sum 0.

    Returns the tile's unnormalised weights, the factor for earlier weights, and the new max and sum.
    """
    new_max = tl.maximum(row_max, tl.max(scores, axis=1))
    shift = finite_max(new_max)
    weights = exp(scores - shift[:, None])
    rescale = exp(row_max - shift)
    return weights, rescale, new_max, row_sum * rescale + tl.sum(weights, axis=1)


@triton.jit
def softmax_finish(row_max: tl.tensor, row_sum: tl.tensor) -> tl.tuple:
    """The factor that normalises the weights, and the log-sum-exp, which is −inf for an empty row."""
    row_sum = tl.where(row_sum == 0.0, 1.0, row_sum)
    return 1.0 / row_sum, row_max + tl.log(row_sum)
