"""The passes, tied to autograd twice.

`torch.compile` needs registered operations. Eager calls skip their dispatch, which costs more than a launch.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kcli.kernels.mta_layer import passes
from kcli.kernels.mta_layer.passes import Weights
from kcli.kernels.mta_layer.softmax import empty_stats


def attend(q: Tensor, k: Tensor, v: Tensor, weights: Weights, scale: float) -> Tensor:
    out: Tensor
    if torch.compiler.is_compiling():
        out, _ = forward_op(q, k, v, *weights, scale)
    else:
        out = _Eager.apply(q, k, v, *weights, scale)
    return out


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pre_conv: Tensor | None,
    pre_mix: Tensor | None,
    post_conv: Tensor | None,
    post_mix: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    return passes.forward(q, k, v, Weights(pre_conv, pre_mix, post_conv, post_mix), scale)


def _backward(
    grad_out: Tensor,
    stats: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    weights: Sequence[Tensor | None],
    scale: float,
    needed: Sequence[bool],
) -> list[Tensor]:
    return passes.backward(grad_out, q, k, v, stats, Weights(*weights), scale, needed)


def _gradients(
    backward: Callable[..., list[Tensor]], ctx: Any, grad_out: Tensor
) -> tuple[Tensor | None, ...]:
    stats, q, k, v, *weights = ctx.saved_tensors
    needed = ctx.needs_input_grad[3:7]
    grads = iter(backward(grad_out, stats, q, k, v, weights, ctx.scale, needed))
    return tuple(next(grads) if need else None for need in (True, True, True, *needed, False))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(output[1], *tensors)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        output = _forward(*inputs)
        _save(ctx, inputs, output)
        return output[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        return _gradients(_backward, ctx, grad_out)


forward_op = torch.library.custom_op("kcli::mta_attention", _forward, mutates_args=())
backward_op = torch.library.custom_op("kcli::mta_attention_backward", _backward, mutates_args=())
forward_op.register_autograd(
    lambda ctx, grad_out, _: _gradients(backward_op, ctx, grad_out), setup_context=_save
)


@forward_op.register_fake
def _forward_shapes(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), empty_stats(q)


@backward_op.register_fake
def _backward_shapes(
    grad_out: Tensor,
    stats: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    weights: Sequence[Tensor],
    scale: float,
    needed: Sequence[bool],
) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in (q, k, v, *itertools.compress(weights, needed))]
