"""The forward and the backward pass: the kernels in order, for one band after another.

A band's result needs its probabilities from a few rows earlier on, and those their scores from earlier still.
Backward, a band computes all of them again, and sends its own rows' gradient through them. Gradients are
linear in that, so the bands' shares add up where they overlap.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kcli.kernels.mta.layer.bands import Band, Plan, plan_bands
from kcli.kernels.mta.layer.convolve import conv_terms, convolve, convolve_backward
from kcli.kernels.mta.layer.mix import mix, mix_terms
from kcli.kernels.mta.layer.products import multiply_into_band, sum_over_keys, sum_over_queries
from kcli.kernels.mta.layer.softmax import empty_stats, softmax, softmax_backward
from kcli.kernels.runtime.device import launch_guard


class Weights(NamedTuple):
    pre_conv: Tensor | None
    pre_mix: Tensor | None
    post_conv: Tensor | None
    post_mix: Tensor | None

    def contiguous(self) -> "Weights":
        return Weights(*(None if weight is None else weight.contiguous() for weight in self))

    @property
    def context(self) -> int:
        """How many earlier queries a row depends on."""
        return reach(self.pre_conv) + reach(self.post_conv)

    @property
    def softmax_mixes(self) -> tuple[Tensor | None, Tensor | None]:
        """Those with no convolution between them and the softmax."""
        return self.pre_mix, self.post_mix if self.post_conv is None else None


def reach(conv: Tensor | None) -> int:
    """How many earlier rows a convolution reads."""
    return 0 if conv is None else conv.shape[2] - 1


def forward(q: Tensor, k: Tensor, v: Tensor, weights: Weights, scale: float) -> tuple[Tensor, Tensor]:
    """The result, and the softmax's statistics."""
    out, stats, weights = q.new_empty(q.shape), empty_stats(q), weights.contiguous()
    if out.numel() == 0:
        return out, stats
    plan, buffers = _workspace(q, k, weights, [q.dtype if weights.pre_conv is None else torch.float32])
    with launch_guard("q", q):
        for sequences, bands in plan.groups:
            for band in bands:
                tensors = q[sequences], k[sequences], v[sequences], out[sequences], stats[sequences]
                _forward_band(*tensors, weights, scale, band, buffers)
    return out, stats


def _forward_band(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    stats: Tensor,
    weights: Weights,
    scale: float,
    band: Band,
    buffers: Sequence[Tensor],
) -> None:
    keys, (scores, spare) = k.shape[2], buffers
    probs_band = band.with_earlier(reach(weights.post_conv))
    scores_band = probs_band.with_earlier(reach(weights.pre_conv))
    multiply_into_band(_rows(q, scores_band, keys), k, scores, scores_band, scale)
    if weights.pre_conv is not None:
        convolve(scores, weights.pre_conv, spare, probs_band)
        scores, spare = spare, scores
    probs, stats = spare.view(q.dtype), stats[:, probs_band.first - keys :]
    softmax(scores, probs, stats, weights.softmax_mixes, probs_band, has_stats=False)
    if weights.post_conv is not None:
        convolve(probs, weights.post_conv, convolved := scores.view(q.dtype), band)
        probs = convolved
        if weights.post_mix is not None:
            mix(probs, weights.post_mix, None, None, band)
    sum_over_keys(probs, v, _rows(out, band, keys), band, 1.0, add=False)


def backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    stats: Tensor,
    weights: Weights,
    scale: float,
    needed: Sequence[bool],
) -> list[Tensor]:
    """The gradients of q, k and v, and then of the weights for which `needed` is true."""
    if q.numel() == 0:
        chosen = [weight for weight, need in zip(weights, needed, strict=True) if need and weight is not None]
        return [tensor.new_zeros(tensor.shape) for tensor in (q, k, v, *chosen)]
    weights = weights.contiguous()
    if grad_out.stride(3) != 1:  # as after a sum; it would be read element by element, many times over
        grad_out = grad_out.contiguous()
    convolved = [] if weights.pre_conv is None else [torch.float32]
    after_softmax = [q.dtype] * (2 if weights.post_conv is None else 3)
    plan, buffers = _workspace(q, k, weights, convolved + after_softmax)
    terms = Weights(*(
        make(weight, plan.largest) if need and weight is not None else None
        for make, weight, need in zip((conv_terms, mix_terms) * 2, weights, needed, strict=True)
    ))  # fmt: skip
    grads = [tensor.new_empty(tensor.shape) for tensor in (q, k, v)]
    with launch_guard("q", q):
        for sequences, bands in plan.groups:
            tensors = grad_out[sequences], q[sequences], k[sequences], v[sequences], stats[sequences]
            targets = [grad[sequences] for grad in grads]
            totals = [_total_for(target, q.shape[1], len(bands) > 1) for target in targets]
            for band in bands:
                _backward_band(*tensors, weights, scale, band, list(buffers), totals, terms, len(bands) > 1)
            for target, total in zip(targets, totals, strict=True):
                if total is not target:
                    _fold(total, target)
    return grads + [term.sum(0).to(q.dtype) for term in terms if term is not None]


def _backward_band(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    stats: Tensor,
    weights: Weights,
    scale: float,
    band: Band,
    free: list[Tensor],
    totals: Sequence[Tensor],
    terms: Weights,
    add: bool,
) -> None:
    keys, (q_grad, k_grad, v_grad) = k.shape[2], totals
    probs_band = band.with_earlier(reach(weights.post_conv))
    scores_band = probs_band.with_earlier(reach(weights.pre_conv))
    q, grad_out = _rows(q, scores_band, keys), _rows(grad_out, band, keys)
    stats = stats[:, probs_band.first - keys :]

    scores = convolved = free.pop(0)
    multiply_into_band(q, k, scores, scores_band, scale)
    if weights.pre_conv is not None:
        convolve(scores, weights.pre_conv, convolved := free.pop(0), probs_band)
    multiply_into_band(grad_out, v, grad := free.pop(), band, 1.0)

    if weights.post_conv is None:
        mixes, mix_grads = weights.softmax_mixes, (terms.pre_mix, terms.post_mix)
        softmax_backward(convolved, grad, stats, probs := free.pop(), mixes, mix_grads, band)
        sum_over_queries(probs, grad_out, v_grad, band, 1.0, add)
    else:
        probs, result = free
        softmax(convolved, probs, stats, weights.softmax_mixes, probs_band, has_stats=True)
        convolve(probs, weights.post_conv, result, band)
        if weights.post_mix is not None:
            mix(result, weights.post_mix, grad, terms.post_mix, band)
        sum_over_queries(result, grad_out, v_grad, band, 1.0, add)
        convolve_backward(probs, grad, weights.post_conv, result, terms.post_conv, band, of_scores=False)
        grad, mix_grads = result, (terms.pre_mix, None)
        softmax_backward(convolved, grad, stats, None, weights.softmax_mixes, mix_grads, probs_band)

    if weights.pre_conv is not None:
        convolve_backward(scores, grad, weights.pre_conv, probs, terms.pre_conv, probs_band, of_scores=True)
        grad = probs
    sum_over_keys(grad, k, _rows(q_grad, scores_band, keys), scores_band, scale, add)
    sum_over_queries(grad, q, k_grad, scores_band, scale, add)


def _workspace(
    q: Tensor, k: Tensor, weights: Weights, others: Sequence[torch.dtype]
) -> tuple[Plan, Sequence[Tensor]]:
    """The bands, and their buffers: an fp32 one for the scores, and then the others."""
    batch, heads, queries, _ = q.shape
    dtypes = torch.float32, *others
    plan = plan_bands(batch, heads, queries, k.shape[2], weights.context, sum(d.itemsize for d in dtypes))
    return plan, [q.new_empty(plan.buffer_size, dtype=dtype) for dtype in dtypes]


def _rows(vectors: Tensor, band: Band, keys: int) -> Tensor:
    """From the band's first query on. The last query is at the last key."""
    return vectors[:, :, band.first - keys :]


def _total_for(grad: Tensor, heads: int, banded: bool) -> Tensor:
    """Where several bands or heads share a gradient, they add it up in fp32, each head on its own."""
    if not banded and grad.shape[1] == heads:
        return grad
    allocate = grad.new_zeros if banded else grad.new_empty
    return allocate((grad.shape[0], heads, *grad.shape[2:]), dtype=torch.float32)


def _fold(total: Tensor, grad: Tensor) -> None:
    grad.copy_(total if total.shape == grad.shape else total.unflatten(1, (grad.shape[1], -1)).sum(2))
