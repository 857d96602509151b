"""The forward and backward passes, as one differentiable operation."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from kcli.kernels.mta.scores.convolve import convolve_probs, scores_grad
from kcli.kernels.mta.scores.options import Convolution
from kcli.kernels.mta.scores.row_stats import empty_stats, is_sparse, row_stats
from kcli.kernels.mta.scores.toeplitz import plan_gemm, toeplitz_matrix
from kcli.kernels.mta.scores.weight_grad import weight_grads_and_means
from kcli.kernels.runtime.device import launch_guard
from kcli.kernels.runtime.differentiable import Backward, Gradients, differentiable


def _forward(
    scores: Tensor, weight: Tensor, bias: Tensor | None, conv: Sequence[int], sparse: bool
) -> tuple[Tensor, Tensor]:
    """The output, and the rows' statistics."""
    conv = Convolution(*conv)
    gemm = plan_gemm(
        weight.shape, conv, scores.shape[3], scores.itemsize, scores.device, sparse=sparse, transposed=False
    )
    bias = None if bias is None else bias.contiguous()
    with launch_guard("scores", scores):
        toeplitz, stats = toeplitz_matrix(weight, gemm), row_stats(scores, sparse)
        return convolve_probs(scores, stats, toeplitz, bias, gemm, conv.out_length), stats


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
    sizes = scores.shape[3], scores.itemsize, scores.device
    gemm = plan_gemm(weight.shape, Convolution(*conv), *sizes, sparse=is_sparse(stats), transposed=True)
    with launch_guard("scores", scores):
        toeplitz = toeplitz_matrix(weight, gemm)
        grads, means = weight_grads_and_means(
            grad_out,
            scores,
            stats,
            toeplitz,
            gemm,
            needs_parameters=needs_parameters,
            needs_means=needs_scores,
        )
        return (
            grads if means is None else [scores_grad(grad_out, scores, stats, means, toeplitz, gemm), *grads]
        )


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
    return weight.new_empty((scores.shape[0], weight.shape[0], side, side)), empty_stats(scores, sparse)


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
    _forward,
    _backward,
    forward_shapes=_forward_shapes,
    backward_shapes=_backward_shapes,
    save=_save,
    gradients=_gradients,
)
