"""The metric in which tokens are compared: the second moment M of the other side's sampled rows.

The method's features are X = K·L, where L·Lᵀ = M. But it needs only their dot products, x·x′ = k·M·k′, so
neither X nor the Cholesky factor is computed. M is stored as a high and a low part in the tokens' dtype.
Their sum has twice the precision, and both multiply the tokens on the tensor cores without a conversion.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.numerics import power_of_2_below, split_hi_lo
from kcli.kernels.runtime.arguments import check_choice, check_number
from kcli.kernels.runtime.integers import ceil_div
from kcli.kernels.runtime.launch import compiler_options
from kcli.kernels.video.layout import Strides, block_d, cta_head, head_sizes, load_rows, strides_of
from kcli.kernels.video.problem import configured_for
from kcli.kernels.video.reblock.config import moment_config, norms_config

MIN_NORM = tl.constexpr(1e-12)
M2_SIDES = ("both", "key", "query", "none")


class Metric(NamedTuple):
    hi_lo: Tensor
    """[batch, heads, 2, padded D, padded D]. Their sum is M / scale, which fp16 can hold."""
    scale: Tensor
    """fp32 [batch, heads]: about M's mean eigenvalue. 0 stands for M = I, which is skipped."""


def check_moment(moment: str, ridge: float) -> None:
    check_choice("moment", moment, ("raw", "unit"))
    if check_number("ridge", ridge) < 0:
        raise ValueError(f"ridge is {ridge}, but must be at least 0")


@triton.jit
def dot_hi_lo(rows: tl.tensor, high: tl.tensor, low: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    if rows.dtype != tl.float32:
        acc = tl.dot(rows, low, acc)
    return tl.dot(rows, high, acc, input_precision="ieee")  # tf32x3 would exceed shared memory


@triton.jit
def hi_lo_at(hi_lo_ptr: tl.tensor, head: tl.tensor, rows: tl.tensor, BLOCK_D: tl.constexpr) -> tl.tuple:
    dims = tl.arange(0, BLOCK_D)
    high_ptr = hi_lo_ptr + head * (2 * BLOCK_D * BLOCK_D) + rows[:, None] * BLOCK_D + dims[None, :]
    return high_ptr, high_ptr + BLOCK_D * BLOCK_D


@triton.jit(do_not_specialize=["heads", "tokens", "samples"])
def moment_kernel(
    x_ptr: tl.tensor,
    sample_ptr: tl.tensor,
    hi_lo_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    strides: Strides,
    heads: tl.tensor,
    tokens: tl.tensor,
    samples: tl.tensor,
    ridge: tl.tensor,
    UNIT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    head, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_D)
    moment = tl.zeros([BLOCK_D, BLOCK_D], tl.float32)
    for first in range(0, samples, TILE):
        positions = first + tl.arange(0, TILE)
        ids = tl.load(sample_ptr + positions, positions < samples, 0)
        ids = tl.where(ids < 0, ids + tokens, ids)
        # The host cannot check the indices without a synchronisation, so one out of range gives NaN.
        readable = (positions < samples) & (ids >= 0) & (ids < tokens)
        rows = load_rows(x_ptr, strides, heads, head, ids, readable, dims, HEAD_DIM)
        rows = tl.where((readable | (positions >= samples))[:, None], rows, float("nan"))
        if UNIT:
            rows = rows.to(tl.float32)
            rows /= tl.maximum(tl.sqrt(tl.sum(rows * rows, 1)), MIN_NORM)[:, None]
        moment = tl.dot(tl.trans(rows), rows, moment, input_precision="ieee")

    diagonal = dims[:, None] == dims[None, :]
    mean_diagonal = tl.sum(tl.where(diagonal, moment, 0.0)) / HEAD_DIM
    divisor = tl.where(mean_diagonal == 0, 1.0, mean_diagonal)
    if hi_lo_ptr.dtype.element_ty == tl.float32:  # divide exactly: a factorisation magnifies each rounding
        unit = power_of_2_below(divisor)
        moment = (moment + tl.where(diagonal, ridge * divisor, 0.0)) / unit
        scale = tl.where(mean_diagonal == 0, 0.0, unit / samples)
    else:
        moment = (moment / divisor + tl.where(diagonal, ridge, 0.0)) / (1 + ridge)
        scale = mean_diagonal / samples * (1 + ridge)
    high, low = split_hi_lo(moment, hi_lo_ptr.dtype.element_ty)
    high_ptr, low_ptr = hi_lo_at(hi_lo_ptr, head, dims, BLOCK_D)
    tl.store(high_ptr, high)
    tl.store(low_ptr, low)
    tl.store(scale_ptr + head, scale)


def identity_metric(q: Tensor) -> Metric:
    batch, _, heads, _ = q.shape
    hi_lo = q.new_empty((batch, heads, 2, block_d(q), block_d(q)))
    return Metric(hi_lo, q.new_zeros((batch, heads), dtype=torch.float32))


def sampled_metric(
    x: Tensor, heads: int, sample: Tensor, moment: str, ridge: float, dtype: torch.dtype
) -> Metric:
    """Of the rows `sample` of x [batch, tokens, heads or KV heads, D], with M's parts in `dtype`."""
    batch, tokens, _, _ = x.shape
    hi_lo = x.new_empty((batch, heads, 2, block_d(x), block_d(x)), dtype=dtype)
    scale = x.new_empty((batch, heads), dtype=torch.float32)
    config = moment_config(on_tensor_cores=moment == "raw" and x.dtype != torch.float32)
    config = configured_for(config, x, moment=moment)
    moment_kernel[(batch * heads,)](
        x,
        sample,
        hi_lo,
        scale,
        strides=strides_of(x, heads),
        heads=heads,
        tokens=tokens,
        samples=len(sample),
        ridge=float(ridge),
        UNIT=moment == "unit",
        **head_sizes(x),
        TILE=config.tile,
        **compiler_options(config),
    )
    return Metric(hi_lo, scale)


@triton.jit(do_not_specialize=["heads", "batch_heads", "video_len"])
def norms_kernel(
    x_ptr: tl.tensor,
    hi_lo_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    norms_ptr: tl.tensor,
    strides: Strides,
    heads: tl.tensor,
    batch_heads: tl.tensor,
    video_len: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    TILE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    head, chunk = cta_head(batch_heads)
    start, end = chunk * CHUNK, tl.minimum((chunk + 1) * CHUNK, video_len)
    norms_ptr += head * video_len
    scale, dims = tl.load(scale_ptr + head), tl.arange(0, BLOCK_D)
    if scale == 0:
        for first in range(start, end, TILE):
            ids = first + tl.arange(0, TILE)
            rows = load_rows(x_ptr, strides, heads, head, ids, ids < end, dims, HEAD_DIM)
            tl.store(norms_ptr + ids, tl.sqrt(tl.sum(rows.to(tl.float32) * rows, 1)), ids < end)
    else:
        high_ptr, low_ptr = hi_lo_at(hi_lo_ptr, head, dims, BLOCK_D)
        high, low = tl.load(high_ptr), tl.load(low_ptr)
        for first in range(start, end, TILE):
            ids = first + tl.arange(0, TILE)
            rows = load_rows(x_ptr, strides, heads, head, ids, ids < end, dims, HEAD_DIM)
            squares = tl.sum(dot_hi_lo(rows, high, low) * rows, 1)
            tl.store(norms_ptr + ids, tl.sqrt(tl.abs(squares)) * tl.sqrt(scale), ids < end)


def feature_norms(x: Tensor, video_len: int, metric: Metric) -> Tensor:
    """fp32 [batch, heads, video_len]: the lengths of the first `video_len` tokens' features."""
    batch, heads = metric.scale.shape
    norms = x.new_empty((batch, heads, video_len), dtype=torch.float32)
    config = configured_for(norms_config(x.itemsize), x)
    norms_kernel[(batch * heads * ceil_div(video_len, config.chunk),)](
        x,
        *metric,
        norms,
        strides=strides_of(x, heads),
        heads=heads,
        batch_heads=batch * heads,
        video_len=video_len,
        **head_sizes(x),
        TILE=config.tile,
        CHUNK=config.chunk,
        **compiler_options(config),
    )
    return norms
