"""`multi_token_attention`: the public call, and the checks on its arguments."""

import operator
from typing import Any

import torch
from torch import Tensor

from kcli.kernels.mta.scores.operation import attend
from kcli.kernels.mta.scores.options import Convolution, check_channels
from kcli.kernels.runtime.arguments import (
    FLOAT_DTYPES,
    Size,
    as_pair,
    autocast,
    autocast_dtype,
    check_flag,
    check_tensor,
)
from kcli.kernels.runtime.launch import cache_by_layout


def multi_token_attention(
    scores: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
    sparse: bool = False,
    *,
    causal_conv: bool = True,
) -> Tensor:
    """Causal softmax of the scores, a 2-D convolution over (query, key), and zeros above the diagonal.

    scores [B, C_in, L, L] and weight [C_out, C_in / groups, Kh, Kw] give [B, C_out, L', L']. `sparse` takes
    sparsemax for softmax. With `causal_conv`, no row reads a later query. docs/training.md has the details.

    Gradients go to scores, weight and bias. Under autocast the convolution and the output take its dtype.
    """
    check_tensor("scores", scores, ("batch", "channels", "L", "L"), FLOAT_DTYPES)
    if dtype := autocast_dtype(scores):
        weight, bias = autocast(weight, dtype), autocast(bias, dtype)
    options = (
        as_pair("stride", stride, least=1),
        as_pair("padding", padding, least=0),
        as_pair("dilation", dilation, least=1),
        operator.index(groups),
        check_flag("causal_conv", causal_conv),
        dtype or scores.dtype,
    )
    check = _convolution if torch.compiler.is_compiling() else _known_convolution
    return attend(scores, weight, bias, check((scores, weight, bias), options), bool(sparse))


def _convolution(tensors: tuple[Tensor, Tensor, Tensor | None], options: tuple[Any, ...]) -> tuple[int, ...]:
    """The fields of a `Convolution`, once the tensors are found to fit the options."""
    (scores, weight, bias), (strides, padding, dilations, groups, causal_conv, dtype) = tensors, options
    (_, in_channels, length, keys), device = scores.shape, scores.device
    check_tensor("weight", weight, ("C_out", "C_in / groups", "Kh", "Kw"), (dtype,), device)
    out_channels, group_channels, kernel_rows, kernel_cols = weight.shape
    if bias is not None:
        check_tensor("bias", bias, (out_channels,), (dtype,), device)
    if length != keys or length == 0:
        raise ValueError(f"scores has {length} queries and {keys} keys, but must be square and not empty")
    if weight.numel() == 0:
        raise ValueError(f"weight has shape {list(weight.shape)}, but must not be empty")
    check_channels(in_channels, out_channels, groups)
    if group_channels * groups != in_channels:
        raise ValueError(
            f"weight takes {group_channels} channels a group, but scores has {in_channels // groups}"
        )

    pad_rows, pad_cols = padding
    reach_rows, reach_cols = (kernel_rows - 1) * dilations[0], (kernel_cols - 1) * dilations[1]
    out_rows = (length + 2 * pad_rows - reach_rows - 1) // strides[0] + 1
    out_cols = (length + 2 * pad_cols - reach_cols - 1) // strides[1] + 1
    if out_rows != out_cols or out_rows < 1:
        raise ValueError(
            f"a {kernel_rows}x{kernel_cols} weight with stride {strides}, padding {padding} and dilation "
            f"{dilations} at L {length} gives a {max(out_rows, 0)}x{max(out_cols, 0)} output, "
            "but it must be square and not empty"
        )
    top = reach_rows if causal_conv else pad_rows
    conv = Convolution(
        top=top,
        left=pad_cols,
        row_stride=strides[0],
        col_stride=strides[1],
        row_dilation=dilations[0],
        col_dilation=dilations[1],
        groups=groups,
        out_length=out_rows,
    )
    return tuple(conv)


_known_convolution = cache_by_layout(_convolution)
