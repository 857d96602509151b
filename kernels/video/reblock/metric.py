"""The metric in which tokens are compared: the second moment M of the other side's sampled rows.

The method's features are X = K·L, where L·Lᵀ = M. But it only ever takes their products with each other, x·x′
= k·M·k′, so the build needs neither X nor a factorisation. M is kept as two matrices in the tokens' dtype,
whose sum has twice its precision: tokens then meet it on the tensor cores as they are.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.numerics import power_of_2_below
from kcli.kernels.runtime.arguments import check_choice, check_number
from kcli.kernels.runtime.device import COMPILER_OPTIONS, ceil_div
from kcli.kernels.video.layout import own_head, rows_at

SHORTEST = tl.constexpr(1e-12)
_SHARE = tl.constexpr(2048)  # tokens whose norms one program takes, so that it loads M once for many
M2_SIDES = ("both", "key", "query", "none")


class Metric(NamedTuple):
    pieces: Tensor
    """[batch · heads, 2, D, D]. Their sum is M / scale, which fp16 can hold."""
    scale: Tensor
    """fp32 [batch · heads]: about M's mean eigenvalue. 0 stands for M = I, which is skipped."""


def check_moment(moment: str, ridge: float) -> None:
    check_choice("moment", moment, ("raw", "unit"))
    if check_number("ridge", ridge) < 0:
        raise ValueError(f"ridge is {ridge}, but must be at least 0")


@triton.jit
def in_two(x: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    high = x.to(dtype)
    return high, (x - high.to(tl.float32)).to(dtype)


@triton.jit
def times_pieces(rows: tl.tensor, high: tl.tensor, low: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    if rows.dtype != tl.float32:
        acc = tl.dot(rows, low, acc)
    return tl.dot(rows, high, acc, input_precision="ieee")  # three TF32 products would outgrow shared memory


@triton.jit
def pieces_at(pieces_ptr: tl.tensor, head: tl.tensor, rows: tl.tensor, HEAD_DIM: tl.constexpr) -> tl.tuple:
    dims = tl.arange(0, HEAD_DIM)
    high_ptr = pieces_ptr + head * (2 * HEAD_DIM * HEAD_DIM) + rows[:, None] * HEAD_DIM + dims[None, :]
    return high_ptr, high_ptr + HEAD_DIM * HEAD_DIM


@triton.jit(do_not_specialize=["heads", "tokens", "samples"])
def moment_kernel(
    x_ptr: tl.tensor,
    sample_ptr: tl.tensor,
    pieces_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    strides: tl.tuple,
    heads: tl.tensor,
    tokens: tl.tensor,
    samples: tl.tensor,
    ridge: tl.tensor,
    UNIT: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    head = tl.program_id(0).to(tl.int64)
    moment = tl.zeros([HEAD_DIM, HEAD_DIM], tl.float32)
    for first in range(0, samples, TILE):
        places = first + tl.arange(0, TILE)
        ids = tl.load(sample_ptr + places, places < samples, 0)
        ids = tl.where(ids < 0, ids + tokens, ids)
        # An index outside the tensor must show, and the host cannot check it without waiting for the GPU.
        readable = (places < samples) & (ids >= 0) & (ids < tokens)
        rows = tl.load(rows_at(x_ptr, strides, heads, head, ids, HEAD_DIM), readable[:, None], 0.0)
        rows = tl.where((readable | (places >= samples))[:, None], rows, float("nan"))
        if UNIT:
            rows = rows.to(tl.float32)
            rows /= tl.maximum(tl.sqrt(tl.sum(rows * rows, 1)), SHORTEST)[:, None]
        moment = tl.dot(tl.trans(rows), rows, moment, input_precision="ieee")

    diagonal = tl.arange(0, HEAD_DIM)[:, None] == tl.arange(0, HEAD_DIM)[None, :]
    mean_diagonal = tl.sum(tl.where(diagonal, moment, 0.0)) / HEAD_DIM
    divisor = tl.where(mean_diagonal == 0, 1.0, mean_diagonal)
    if pieces_ptr.dtype.element_ty == tl.float32:  # divide exactly: a factorisation magnifies each rounding
        unit = power_of_2_below(divisor)
        moment = (moment + tl.where(diagonal, ridge * divisor, 0.0)) / unit
        scale = tl.where(mean_diagonal == 0, 0.0, unit / samples)
    else:
        moment = (moment / divisor + tl.where(diagonal, ridge, 0.0)) / (1 + ridge)
        scale = mean_diagonal / samples * (1 + ridge)
    high, low = in_two(moment, pieces_ptr.dtype.element_ty)
    high_ptr, low_ptr = pieces_at(pieces_ptr, head, tl.arange(0, HEAD_DIM), HEAD_DIM)
    tl.store(high_ptr, high)
    tl.store(low_ptr, low)
    tl.store(scale_ptr + head, scale)


def identity_metric(x: Tensor) -> Metric:
    batch, _, heads, head_dim = x.shape
    pieces = x.new_empty((batch * heads, 2, head_dim, head_dim))
    return Metric(pieces, x.new_zeros(batch * heads, dtype=torch.float32))


def sampled_metric(x: Tensor, sample: Tensor, moment: str, ridge: float, dtype: torch.dtype) -> Metric:
    """Of the rows `sample` of x [batch, tokens, heads, D], with pieces in `dtype`."""
    batch, tokens, heads, head_dim = x.shape
    pieces = x.new_empty((batch * heads, 2, head_dim, head_dim), dtype=dtype)
    scale = x.new_empty(batch * heads, dtype=torch.float32)
    on_tensor_cores = moment == "raw" and x.dtype != torch.float32
    moment_kernel[(batch * heads,)](
        x, sample, pieces, scale, x.stride(), heads, tokens, len(sample), float(ridge),
        UNIT=moment == "unit", HEAD_DIM=head_dim, TILE=128 if on_tensor_cores else 16, num_warps=8,
        num_stages=1, **COMPILER_OPTIONS,
    )  # fmt: skip
    return Metric(pieces, scale)


@triton.jit(do_not_specialize=["heads", "heads_in_all", "cells"])
def norms_kernel(
    x_ptr: tl.tensor,
    pieces_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    norms_ptr: tl.tensor,
    strides: tl.tuple,
    heads: tl.tensor,
    heads_in_all: tl.tensor,
    cells: tl.tensor,
    HEAD_DIM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    head, share = own_head(heads_in_all)
    start, end = share * _SHARE, tl.minimum((share + 1) * _SHARE, cells)
    norms_ptr += head * cells
    scale = tl.load(scale_ptr + head)
    if scale == 0:
        for first in range(start, end, TILE):
            ids = first + tl.arange(0, TILE)
            rows = tl.load(rows_at(x_ptr, strides, heads, head, ids, HEAD_DIM), (ids < end)[:, None], 0.0)
            tl.store(norms_ptr + ids, tl.sqrt(tl.sum(rows.to(tl.float32) * rows, 1)), ids < end)
    else:
        high_ptr, low_ptr = pieces_at(pieces_ptr, head, tl.arange(0, HEAD_DIM), HEAD_DIM)
        high, low = tl.load(high_ptr), tl.load(low_ptr)
        for first in range(start, end, TILE):
            ids = first + tl.arange(0, TILE)
            rows = tl.load(rows_at(x_ptr, strides, heads, head, ids, HEAD_DIM), (ids < end)[:, None], 0.0)
            squares = tl.sum(times_pieces(rows, high, low) * rows, 1)
            tl.store(norms_ptr + ids, tl.sqrt(tl.abs(squares)) * tl.sqrt(scale), ids < end)


def feature_norms(x: Tensor, cells: int, metric: Metric) -> Tensor:
    """fp32 [batch, heads, cells]: the lengths of the first `cells` tokens' features."""
    batch, _, heads, head_dim = x.shape
    norms = x.new_empty((batch, heads, cells), dtype=torch.float32)
    tile, warps, stages = (16, 8, 1) if x.dtype == torch.float32 else (64, 4, 3)
    norms_kernel[(batch * heads * ceil_div(cells, _SHARE.value),)](
        x, *metric, norms, x.stride(), heads, batch * heads, cells, HEAD_DIM=head_dim, TILE=tile,
        num_warps=warps, num_stages=stages, **COMPILER_OPTIONS,
    )  # fmt: skip
    return norms
