"""The backward pass: the kernels in order, for one band after another.

A band recomputes its scores and probabilities with their halos, and propagates only its own rows' gradient
through them. Gradients are linear in that, so overlapping bands' contributions add up.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kcli.kernels.mta.layer.bands import Band
from kcli.kernels.mta.layer.conv_weight_grad import add_conv_weight_grad, conv_partials
from kcli.kernels.mta.layer.convolve import convolve, convolve_transposed
from kcli.kernels.mta.layer.mix import mix, mix_partials
from kcli.kernels.mta.layer.operands import Operands, Weights, halo, rows_of, some, workspace
from kcli.kernels.mta.layer.products import dkv_product, pv_product
from kcli.kernels.mta.layer.qk import qk_product
from kcli.kernels.mta.layer.softmax import softmax
from kcli.kernels.mta.layer.softmax_backward import softmax_backward
from kcli.kernels.mta.partials import prepare_sum


class _Gradients(NamedTuple):
    """Where the backward pass puts them."""

    q: Tensor
    k: Tensor
    v: Tensor
    partials: Weights
    largest: Band  # which they were sized for
    add: bool  # to q, k and v, since several bands contribute


def backward_pass(grad_out: Tensor, operands: Operands, needed: Sequence[bool]) -> list[Tensor]:
    """The gradients of q, k and v, and then of the weights for which `needed` is true."""
    q, k, v, _, weights, documents, _ = operands
    if q.numel() == 0:
        chosen = [weight for weight, need in zip(weights, needed, strict=True) if need and weight is not None]
        return [tensor.new_zeros(tensor.shape) for tensor in (q, k, v, *chosen)]
    if grad_out.stride(3) != 1:  # as after a sum; it would be read element by element, many times over
        grad_out = grad_out.contiguous()
    convolved = [] if weights.pre_conv is None else [torch.float32]
    after_softmax = [q.dtype] * (2 if weights.post_conv is None else 3)
    plan, buffers = workspace(q, k.shape[2], weights, convolved + after_softmax)
    wanted = Weights(*(weight if need else None for weight, need in zip(weights, needed, strict=True)))
    partials = _zeroed_partials(wanted, plan.largest, documents is not None)
    grads = [tensor.new_empty(tensor.shape) for tensor in (q, k, v)]
    for sequences, bands in plan.groups:
        group, incoming = operands.of(sequences), some(grad_out, sequences)
        targets = [some(grad, sequences) for grad in grads]
        totals = [_total_for(target, q.shape[1], len(bands) > 1) for target in targets]
        gradients = _Gradients(totals[0], totals[1], totals[2], partials, plan.largest, add=len(bands) > 1)
        for band in bands:
            _backward_band(incoming, group, gradients, band, list(buffers))
        for target, total in zip(targets, totals, strict=True):
            if total is not target:
                _reduce_into(total, target)
    return grads + [
        _sum_partials(partial, weight)
        for partial, weight in zip(partials, weights, strict=True)
        if partial is not None and weight is not None
    ]


def _zeroed_partials(weights: Weights, largest: Band, has_documents: bool) -> Weights:
    pre_conv, pre_mix, post_conv, post_mix = weights
    return Weights(
        None if pre_conv is None else conv_partials(pre_conv, largest, has_documents, of_scores=True),
        None if pre_mix is None else mix_partials(pre_mix, largest),
        None if post_conv is None else conv_partials(post_conv, largest, has_documents, of_scores=False),
        None if post_mix is None else mix_partials(post_mix, largest),
    )


def _sum_partials(partials: Tensor, weight: Tensor) -> Tensor:
    launch = prepare_sum(partials.numel() // weight.numel(), weight.numel(), 0, False, weight.device)
    launch(partials, grad := weight.new_empty(weight.shape), None)
    return grad


def _backward_band(
    grad_out: Tensor, operands: Operands, gradients: _Gradients, band: Band, free: list[Tensor]
) -> None:
    q, k, v, stats, weights, documents, scale = operands
    q_grad, k_grad, v_grad, partials, largest, add = gradients
    probs_band = band.with_earlier(halo(weights.post_conv))
    scores_band = probs_band.with_earlier(halo(weights.pre_conv))
    q, grad_out = rows_of(q, scores_band), rows_of(grad_out, band)
    stats = stats[:, probs_band.first - band.length :]
    add_conv_grad = functools.partial(add_conv_weight_grad, documents=documents, largest=largest)

    scores = convolved = free.pop(0)
    qk_product(q, k, scores, documents, scores_band, scale)
    if weights.pre_conv is not None:
        convolve(scores, weights.pre_conv, convolved := free.pop(0), documents, probs_band)
    qk_product(grad_out, v, grad := free.pop(), documents, band, 1.0)

    if weights.post_conv is None:
        mixes, mix_grads = weights.softmax_mixes, (partials.pre_mix, partials.post_mix)
        softmax_backward(convolved, grad, stats, probs := free.pop(), mixes, mix_grads, documents, band)
        dkv_product(probs, grad_out, v_grad, documents, band, 1.0, add)
    else:
        probs, result = free
        softmax(convolved, probs, stats, weights.softmax_mixes, documents, probs_band, has_stats=True)
        convolve(probs, weights.post_conv, result, documents, band)
        if weights.post_mix is not None:
            mix(result, weights.post_mix, grad, partials.post_mix, documents, band)
        dkv_product(result, grad_out, v_grad, documents, band, 1.0, add)
        if partials.post_conv is not None:
            add_conv_grad(probs, grad, weights.post_conv, partials.post_conv, band=band, of_scores=False)
        convolve_transposed(grad, weights.post_conv, result, documents, band)
        grad, mix_grads = result, (partials.pre_mix, None)
        softmax_backward(
            convolved, grad, stats, None, weights.softmax_mixes, mix_grads, documents, probs_band
        )

    if weights.pre_conv is not None:
        if partials.pre_conv is not None:
            add_conv_grad(scores, grad, weights.pre_conv, partials.pre_conv, band=probs_band, of_scores=True)
        convolve_transposed(grad, weights.pre_conv, probs, documents, probs_band)
        grad = probs
    pv_product(grad, k, rows_of(q_grad, scores_band), documents, scores_band, scale, add)
    dkv_product(grad, q, k_grad, documents, scores_band, scale, add)


def _total_for(grad: Tensor, heads: int, banded: bool) -> Tensor:
    """Where several bands or query heads share a gradient, it is accumulated in fp32, for each query head."""
    if not banded and grad.shape[1] == heads:
        return grad
    allocate = grad.new_zeros if banded else grad.new_empty
    return allocate((grad.shape[0], heads, *grad.shape[2:]), dtype=torch.float32)


def _reduce_into(total: Tensor, grad: Tensor) -> None:
    grad.copy_(total if total.shape == grad.shape else total.unflatten(1, (grad.shape[1], -1)).sum(2))
