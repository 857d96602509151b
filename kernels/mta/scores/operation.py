"""The forward and backward passes, as one differentiable operation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kcli.kernels.mta.scores import passes
from kcli.kernels.mta.scores.options import Convolution
from kcli.kernels.mta.scores.row_stats import stats_shape
from kcli.kernels.runtime.differentiable import Backward, Gradients, differentiable


def _save(ctx: Any, inputs: tuple[Any, ...], stats: Tensor) -> None:
    scores, weight, _, ctx.conv, _ = inputs
    ctx.save_for_backward(scores, stats, weight)


def _gradients(backward: Backward, ctx: Any, grad_out: Tensor) -> Gradients:
    scores, weight, bias = ctx.needs_input_grad[:3]
    grads = backward(grad_out, *ctx.saved_tensors, ctx.conv, scores, weight or bias)
    return (
        grads[0] if scores else None,
        grads[-2] if weight else None,
        grads[-1] if bias else None,
        None,
        None,
    )


def _forward_shapes(
    scores: Tensor, weight: Tensor, bias: Tensor | None, conv: Sequence[int], sparse: bool
) -> tuple[Tensor, Tensor]:
    side = Convolution(*conv).out_length
    stats = scores.new_empty(stats_shape(scores, sparse), dtype=torch.float32)
    return weight.new_empty((scores.shape[0], weight.shape[0], side, side)), stats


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


attend = differentiable(
    "multi_token_attention",
    passes.forward,
    passes.backward,
    forward_shapes=_forward_shapes,
    backward_shapes=_backward_shapes,
    save=_save,
    gradients=_gradients,
)
