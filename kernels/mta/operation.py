"""The forward and backward passes, tied to autograd twice.

`torch.compile` needs registered operations. Eager calls skip their dispatch, which costs more than a launch.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kcli.kernels.common.launch import launch_guard
from kcli.kernels.mta.band import band_matrix, plan_band
from kcli.kernels.mta.convolve import convolve_probs, scores_grad
from kcli.kernels.mta.options import Convolution
from kcli.kernels.mta.row_stats import empty_stats, row_stats
from kcli.kernels.mta.weight_grad import weight_grads_and_means


def attend(scores: Tensor, weight: Tensor, bias: Tensor | None, conv: Convolution, sparse: bool) -> Tensor:
    out: Tensor
    if torch.compiler.is_compiling():
        out, _ = forward_op(scores, weight, bias, list(conv), sparse)
    else:
        out = _Eager.apply(scores, weight, bias, conv, sparse)
    return out


def _forward(
    scores: Tensor, weight: Tensor, bias: Tensor | None, conv: Sequence[int], sparse: bool
) -> tuple[Tensor, Tensor]:
    """The output, and the rows' statistics."""
    conv = Convolution(*conv)
    band = plan_band(weight.shape, conv, scores.itemsize, transposed=False)
    bias = None if bias is None else bias.contiguous()
    with launch_guard("scores", scores):
        matrix, stats = band_matrix(weight, band), row_stats(scores, sparse)
        return convolve_probs(scores, stats, matrix, bias, band, conv.out_length), stats


def _backward(
    grad_out: Tensor,
    scores: Tensor,
    stats: Tensor,
    weight: Tensor,
    conv: Sequence[int],
    needs_scores: bool,
    needs_parameters: bool,
) -> list[Tensor]:
    """The scores' gradient if needed, and then the weight's and the bias's if needed."""
    band = plan_band(weight.shape, Convolution(*conv), scores.itemsize, transposed=True)
    with launch_guard("scores", scores):
        matrix = band_matrix(weight, band)
        grads, means = weight_grads_and_means(
            grad_out, scores, stats, matrix, band, needs_parameters=needs_parameters, needs_means=needs_scores
        )
        return grads if means is None else [scores_grad(grad_out, scores, stats, means, matrix, band), *grads]


def _gradients(
    backward: Callable[..., list[Tensor]], ctx: Any, grad_out: Tensor
) -> tuple[Tensor | None, ...]:
    scores, weight, bias = ctx.needs_input_grad[:3]
    grads = backward(grad_out, *ctx.saved_tensors, ctx.conv, scores, weight or bias)
    return (
        grads[0] if scores else None,
        grads[-2] if weight else None,
        grads[-1] if bias else None,
        None,
        None,
    )


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, scores: Tensor, weight: Tensor, bias: Tensor | None, conv: Convolution, sparse: bool
    ) -> Tensor:
        out, stats = _forward(scores, weight, bias, conv, sparse)
        ctx.save_for_backward(scores, stats, weight)
        ctx.conv = conv
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        return _gradients(_backward, ctx, grad_out)


forward_op = torch.library.custom_op("kcli::multi_token_attention", _forward, mutates_args=())
backward_op = torch.library.custom_op("kcli::multi_token_attention_backward", _backward, mutates_args=())


@forward_op.register_fake
def _forward_shapes(
    scores: Tensor, weight: Tensor, bias: Tensor | None, conv: Sequence[int], sparse: bool
) -> tuple[Tensor, Tensor]:
    side = Convolution(*conv).out_length
    return weight.new_empty((scores.shape[0], weight.shape[0], side, side)), empty_stats(scores, sparse)


@backward_op.register_fake
def _backward_shapes(
    grad_out: Tensor,
    scores: Tensor,
    stats: Tensor,
    weight: Tensor,
    conv: Sequence[int],
    needs_scores: bool,
    needs_parameters: bool,
) -> list[Tensor]:
    grads = [scores.new_empty(scores.shape)] if needs_scores else []
    if needs_parameters:
        grads += [weight.new_empty(weight.shape), weight.new_empty(weight.shape[0])]
    return grads


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    scores, weight, _, ctx.conv, _ = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(scores, output[1], weight)


forward_op.register_autograd(
    lambda ctx, grad_out, _: _gradients(backward_op, ctx, grad_out), setup_context=_save
)
