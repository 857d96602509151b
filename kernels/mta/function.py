"""`multi_token_attention`: check the arguments, and tie the kernels to autograd."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from kcli.kernels.common.arguments import FLOAT_DTYPES, check_tensor
from kcli.kernels.common.launch import launch_guard
from kcli.kernels.mta.convolve import convolve_grad, convolve_probs
from kcli.kernels.mta.options import Size, as_pair, check_options
from kcli.kernels.mta.softmax import row_stats, softmax_backward_
from kcli.kernels.mta.weight_grad import weight_and_bias_grads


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
    causal_conv: bool | None = None,
) -> Tensor:
    """Causal softmax of the scores, a 2-D convolution over (query, key), and zeros above the diagonal.

    Args:
        scores: [B, C_in, L, L] in fp16, bf16 or fp32, any strides. Values above the diagonal are not used.
        weight: [C_out, C_in / groups, Kh, Kw], in the scores' dtype.
        bias: [C_out].
        padding: one size, or (query axis, key axis). The output, [B, C_out, L', L'], must be square.
        stride, dilation, sparse: only their defaults are supported.
        causal_conv: True moves the query axis's padding, so that no row reads a later query.
            None acts as False, and warns once if a row does.

    Gradients go to scores, weight and bias.
    """
    check_tensor("scores", scores, ("batch", "channels", "L", "L"), FLOAT_DTYPES)
    _, in_channels, length, keys = scores.shape
    dtype, device = (scores.dtype,), scores.device
    check_tensor("weight", weight, ("C_out", "C_in / groups", "Kh", "Kw"), dtype, device)
    out_channels, group_channels, kernel_rows, kernel_cols = weight.shape
    if bias is not None:
        check_tensor("bias", bias, (out_channels,), dtype, device)
    if length != keys or length == 0:
        raise ValueError(f"scores has {length} queries and {keys} keys, but must be square and not empty")
    if weight.numel() == 0:
        raise ValueError(f"weight has shape {list(weight.shape)}, but must not be empty")
    check_options(in_channels, out_channels, stride, dilation, groups, sparse)
    if group_channels * groups != in_channels:
        raise ValueError(
            f"weight takes {group_channels} channels a group, but scores has {in_channels // groups}"
        )

    pad_rows, pad_cols = as_pair("padding", padding, least=0)
    out_rows, out_cols = length + 2 * pad_rows - kernel_rows + 1, length + 2 * pad_cols - kernel_cols + 1
    if out_rows != out_cols or out_rows < 1:
        raise ValueError(
            f"padding {pad_rows}x{pad_cols} with a {kernel_rows}x{kernel_cols} weight at L {length} gives a "
            f"{out_rows}x{out_cols} output, but it must be square and not empty"
        )
    if causal_conv is None and pad_rows < kernel_rows - 1 and not torch.compiler.is_compiling():
        _warn_once_of_lookahead()
    top = kernel_rows - 1 if causal_conv else pad_rows
    out: Tensor = _MultiTokenAttention.apply(scores, weight, bias, top, pad_cols, out_rows)
    return out


@functools.cache
def _warn_once_of_lookahead() -> None:
    warnings.warn(
        "this padding lets each row of multi_token_attention read later queries, so a language model can see "
        "its next token: pass causal_conv=True to prevent that, or causal_conv=False to keep it",
        stacklevel=3,
    )


class _MultiTokenAttention(torch.autograd.Function):
    """`top` and `left` are the rows and columns of zeros that the convolution puts before the matrix."""

    @staticmethod
    def forward(
        ctx: Any, scores: Tensor, weight: Tensor, bias: Tensor | None, top: int, left: int, out_length: int
    ) -> Tensor:
        with launch_guard("scores", scores):
            stats = row_stats(scores)
            ctx.save_for_backward(scores, stats, weight)
            ctx.padding = top, left
            return convolve_probs(scores, stats, weight, bias, top, left, out_length)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        scores, stats, weight = ctx.saved_tensors
        needs_scores, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        grad_scores = grad_weight = grad_bias = None
        with launch_guard("scores", scores):
            if needs_weight or needs_bias:
                grad_weight, grad_bias = weight_and_bias_grads(grad_out, scores, stats, weight, *ctx.padding)
            if needs_scores:
                grad_scores = convolve_grad(grad_out, scores, weight, *ctx.padding)
                softmax_backward_(grad_scores, scores, stats)
        return grad_scores, grad_weight, grad_bias if needs_bias else None, None, None, None
