"""Device functions for fp8, which kernels see as bytes: Triton refuses the e4m3 type before sm_89."""

import torch
import triton
import triton.language as tl

from kcli.kernels.common.numerics import power_of_2_below
from kcli.kernels.runtime.arguments import LARGEST_NUMBER, SMALLEST_DIVISOR

FP8_FORMATS = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}
_LARGEST, _SMALLEST = tl.constexpr(LARGEST_NUMBER), tl.constexpr(SMALLEST_DIVISOR)


@triton.jit
def load_scale(scale_ptr: tl.tensor) -> tl.tensor:
    """The host cannot refuse a scale tensor that holds NaN, an infinity or nearly 0. Those count as 0."""
    scale = tl.load(scale_ptr).to(tl.float32)
    return tl.where((tl.abs(scale) >= _SMALLEST) & (tl.abs(scale) <= _LARGEST), scale, 0.0)


@triton.jit
def load_divisor(scale_ptr: tl.tensor) -> tl.tensor:
    """What to divide values by. Under a scale of 0 they are stored as zeros."""
    scale = load_scale(scale_ptr)
    return tl.where(scale == 0, float("inf"), scale)


@triton.jit
def to_fp8(x: tl.tensor, FORMAT: tl.constexpr, ROUNDS_TO_FP8: tl.constexpr) -> tl.tensor:
    """fp32 as bytes, rounded to nearest even and saturated."""
    if ROUNDS_TO_FP8:
        return x.to(tl.float8e4nv if FORMAT == "e4m3" else tl.float8e5).to(tl.uint8, bitcast=True)
    else:
        return _round_in_software(x, FORMAT)


@triton.jit
def _round_in_software(x: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    MANTISSA: tl.constexpr = 3 if FORMAT == "e4m3" else 2
    LEAST_EXPONENT: tl.constexpr = -6 if FORMAT == "e4m3" else -14
    magnitude = tl.minimum(tl.abs(x), 448.0 if FORMAT == "e4m3" else 57344.0)
    binade = tl.maximum(magnitude, 2.0**LEAST_EXPONENT).to(tl.int32, bitcast=True) & 0x7F800000
    # Magic-number rounding: in the sum with `anchor`, one fp32 ulp equals one fp8 ulp.
    anchor = (binade + (23 - MANTISSA << 23)).to(tl.float32, bitcast=True)
    steps = (magnitude + anchor).to(tl.int32, bitcast=True) & 0xFF
    code = tl.where(x == x, (binade >> 23 - MANTISSA) - (127 + LEAST_EXPONENT << MANTISSA) + steps, 0x7F)
    return (code | (x.to(tl.int32, bitcast=True) >> 24) & 0x80).to(tl.uint8)


@triton.jit
def from_fp8(code: tl.tensor, FORMAT: tl.constexpr, HAS_FP8_CAST: tl.constexpr) -> tl.tensor:
    """Bytes as fp16, which holds every fp8 value."""
    if HAS_FP8_CAST:
        return code.to(tl.float8e4nv if FORMAT == "e4m3" else tl.float8e5, bitcast=True).to(tl.float16)
    elif FORMAT == "e5m2":
        return (code.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    else:
        wide = code.to(tl.uint16)
        bits = tl.where(wide & 0x7F == 0x7F, 0x7E00, (wide & 0x80) << 8 | (wide & 0x7F) << 7)
        return bits.to(tl.float16, bitcast=True) * 256.0  # the difference of the exponents' biases


@triton.jit
def fp16_unit(q: tl.tensor) -> tl.tensor:
    """[rows, 1]: the powers of two that bring each row into fp16's range."""
    return power_of_2_below(tl.max(tl.abs(q.to(tl.float32)), 1))[:, None] * 2.0**-14


@triton.jit
def as_fp16(q: tl.tensor) -> tl.tuple:
    """Scale each bf16 row into fp16's range by a power of two. Returns the rows, and those powers.

    One instruction converts fp8 to fp16, and none to bf16, so fp8 keys meet their queries in fp16.
    """
    unit = fp16_unit(q)
    return (q / unit).to(tl.float16), unit
