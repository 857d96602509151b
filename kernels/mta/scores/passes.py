"""The forward and the backward pass: the kernels in order.

At short lengths the host sets the pace, so each pass finds all its launches in one lookup.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kcli.kernels.mta.scores.convolve import prepare_convolve
from kcli.kernels.mta.scores.options import Convolution
from kcli.kernels.mta.scores.row_stats import is_sparse, prepare_row_stats, stats_shape
from kcli.kernels.mta.scores.toeplitz import plan_gemm, prepare_toeplitz
from kcli.kernels.mta.scores.weight_grad import WeightGrad, prepare_weight_grad
from kcli.kernels.runtime.device import launch_guard
from kcli.kernels.runtime.launch import Launch, cache_by_layout

_Options = tuple[tuple[int, ...], bool]  # the fields of a `Convolution`, and whether it is sparsemax


class _Forward(NamedTuple):
    toeplitz: Launch
    toeplitz_size: int
    row_stats: Launch
    stats_shape: tuple[int, ...]
    convolve: Launch
    out_shape: tuple[int, ...]


class _Backward(NamedTuple):
    toeplitz: Launch
    toeplitz_size: int
    weight_grad: WeightGrad
    convolve: Launch
    scores_shape: tuple[int, ...]


def forward(
    scores: Tensor, weight: Tensor, bias: Tensor | None, conv: Sequence[int], sparse: bool
) -> tuple[Tensor, Tensor]:
    """The output, and the rows' statistics."""
    with launch_guard("scores", scores):
        plan = _plan_forward((scores, weight), (tuple(conv), sparse))
        toeplitz, out = weight.new_empty(plan.toeplitz_size), weight.new_empty(plan.out_shape)
        stats = scores.new_empty(plan.stats_shape, dtype=torch.float32)
        plan.toeplitz(weight.contiguous(), toeplitz)
        plan.row_stats(scores, stats)
        plan.convolve(scores, out, toeplitz, stats, None if bias is None else bias.contiguous(), None, None)
    return out, stats


def backward(
    grad_out: Tensor,
    scores: Tensor,
    stats: Tensor,
    weight: Tensor,
    conv: Sequence[int],
    needs_scores: bool,
    needs_parameters: bool,
) -> list[Tensor]:
    """The scores' gradient if needed, and then the weight's and the bias's if needed."""
    with launch_guard("scores", scores):
        plan = _plan_backward((grad_out, scores, weight), (tuple(conv), sparse := is_sparse(stats)))
        multiply, add_up, partials_size, means_shape = plan.weight_grad
        toeplitz = weight.new_empty(plan.toeplitz_size)
        partials = stats.new_empty(partials_size) if needs_parameters else None
        means = stats.new_empty(means_shape) if needs_scores else None
        plan.toeplitz(weight.contiguous(), toeplitz)
        if sparse and needs_parameters and needs_scores:
            multiply(scores, stats, grad_out, toeplitz, None, means)
            multiply(scores, stats, grad_out, toeplitz, partials, None)
        else:
            multiply(scores, stats, grad_out, toeplitz, partials, means)
        grads = []
        if needs_parameters:
            grads = [weight.new_empty(weight.shape), weight.new_empty(grad_out.shape[1])]
            add_up(partials, *grads)
        if needs_scores:
            grads.insert(0, scores.new_empty(plan.scores_shape))
            plan.convolve(grad_out, grads[0], toeplitz, stats, None, scores, means)
    return grads


@cache_by_layout
def _plan_forward(tensors: tuple[Tensor, Tensor], options: _Options) -> _Forward:
    (scores, weight), conv, sparse = tensors, Convolution(*options[0]), options[1]
    gemm = plan_gemm(scores, weight, conv, sparse=sparse, transposed=False)
    return _Forward(
        *prepare_toeplitz(gemm, weight.device),
        prepare_row_stats(scores, sparse),
        stats_shape(scores, sparse),
        *prepare_convolve(scores, None, gemm, conv.out_length, sparse),
    )


@cache_by_layout
def _plan_backward(tensors: tuple[Tensor, Tensor, Tensor], options: _Options) -> _Backward:
    (grad_out, scores, weight), conv, sparse = tensors, Convolution(*options[0]), options[1]
    gemm = plan_gemm(scores, weight, conv, sparse=sparse, transposed=True)
    weight_grad = prepare_weight_grad(scores, grad_out, gemm, sparse)
    return _Backward(
        *prepare_toeplitz(gemm, weight.device),
        weight_grad,
        *prepare_convolve(grad_out, scores, gemm, scores.shape[3], sparse, weight_grad.means_shape[3]),
    )
