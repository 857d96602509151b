"""The forward and backward passes, as one differentiable operation."""

import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from kcli.kernels.mta.layer.backward import backward_pass
from kcli.kernels.mta.layer.documents import documents_table
from kcli.kernels.mta.layer.forward import forward_pass
from kcli.kernels.mta.layer.operands import Operands, Weights
from kcli.kernels.mta.layer.softmax import empty_stats
from kcli.kernels.runtime.device import launch_guard
from kcli.kernels.runtime.differentiable import Backward, Gradients, differentiable


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pre_conv: Tensor | None,
    pre_mix: Tensor | None,
    post_conv: Tensor | None,
    post_mix: Tensor | None,
    doc_ids: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    stats, weights = empty_stats(q), Weights(pre_conv, pre_mix, post_conv, post_mix).contiguous()
    with launch_guard("q", q):
        return forward_pass(Operands(q, k, v, stats, weights, documents_table(doc_ids), scale)), stats


def _backward(
    grad_out: Tensor,
    stats: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    weights: Sequence[Tensor | None],
    doc_ids: Tensor | None,
    scale: float,
    needed: Sequence[bool],
) -> list[Tensor]:
    with launch_guard("q", q):
        operands = Operands(q, k, v, stats, Weights(*weights).contiguous(), documents_table(doc_ids), scale)
        return backward_pass(grad_out, operands, needed)


def _save(ctx: Any, inputs: tuple[Any, ...], stats: Tensor) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(stats, *tensors)


def _gradients(backward: Backward, ctx: Any, grad_out: Tensor) -> Gradients:
    stats, q, k, v, *weights, doc_ids = ctx.saved_tensors
    needed = ctx.needs_input_grad[3:7]
    grads = iter(backward(grad_out, stats, q, k, v, weights, doc_ids, ctx.scale, needed))
    return tuple(next(grads) if need else None for need in (True, True, True, *needed, False, False))


def _forward_shapes(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), empty_stats(q)


def _backward_shapes(
    grad_out: Tensor,
    stats: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    weights: Sequence[Tensor],
    doc_ids: Tensor | None,
    scale: float,
    needed: Sequence[bool],
) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in (q, k, v, *itertools.compress(weights, needed))]


attend = differentiable(
    "mta_attention",
    _forward,
    _backward,
    forward_shapes=_forward_shapes,
    backward_shapes=_backward_shapes,
    save=_save,
    gradients=_gradients,
)
