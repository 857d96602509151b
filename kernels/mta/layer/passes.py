"""The forward and the backward pass: the kernels in order, for one band after another.

A band's result needs a halo of earlier rows of probabilities, and those need a halo of scores. Backward, a
band recomputes both, and propagates only its own rows' gradient through them. Gradients are linear in that,
so overlapping bands' contributions add up.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kcli.kernels.mta.layer.bands import Band, Plan, plan_bands
from kcli.kernels.mta.layer.conv_weight_grad import add_conv_weight_grad, conv_partials
from kcli.kernels.mta.layer.convolve import convolve, convolve_transposed
from kcli.kernels.mta.layer.convolve_last_rows import convolve_last_rows
from kcli.kernels.mta.layer.mix import ctas_per_row, mix, mix_partials
from kcli.kernels.mta.layer.partials import sum_partials
from kcli.kernels.mta.layer.products import dkv_product, pv_product
from kcli.kernels.mta.layer.qk import qk_product
from kcli.kernels.mta.layer.softmax import softmax
from kcli.kernels.mta.layer.softmax_backward import softmax_backward
from kcli.kernels.mta.layer.split_stats import split_stats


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
        return halo(self.pre_conv) + halo(self.post_conv)

    @property
    def softmax_mixes(self) -> tuple[Tensor | None, Tensor | None]:
        """The mixes with no convolution between them and the softmax."""
        return self.pre_mix, self.post_mix if self.post_conv is None else None


def halo(conv: Tensor | None) -> int:
    """How many earlier rows a convolution reads."""
    return 0 if conv is None else conv.shape[2] - 1


class Operands(NamedTuple):
    """What both passes take."""

    q: Tensor
    k: Tensor
    v: Tensor
    stats: Tensor  # of the softmax; the forward pass fills it
    weights: Weights
    documents: Tensor | None  # from `documents_table`
    scale: float

    def of(self, sequences: slice) -> "Operands":
        q, k, v, stats, weights, documents, scale = self
        q, k, v, stats = (_some(tensor, sequences) for tensor in (q, k, v, stats))
        documents = None if documents is None else _some(documents, sequences)
        return Operands(q, k, v, stats, weights, documents, scale)


class _Gradients(NamedTuple):
    """Where the backward pass puts them."""

    q: Tensor
    k: Tensor
    v: Tensor
    partials: Weights
    add: bool  # to q, k and v, since several bands contribute


def forward(operands: Operands) -> Tensor:
    out = operands.q.new_empty(operands.q.shape)
    if out.numel() == 0:
        return out
    plan, buffers = _forward_workspace(operands, operands.k.shape[2])
    for sequences, bands in plan.groups:
        group = operands.of(sequences)
        for band in bands:
            _forward_band(group, _some(out, sequences), band, buffers)
    return out


def last_row(operands: Operands, out: Tensor, length: int) -> None:
    """Of sequences that are left-padded to this length. k and v hold no padding."""
    plan, buffers = _forward_workspace(operands, length)
    for sequences, (last_band, *_) in plan.groups:
        band = last_band._replace(first=length - 1, right_aligned=True)
        _forward_band(operands.of(sequences), _some(out, sequences), band, buffers)


def _forward_workspace(operands: Operands, length: int) -> tuple[Plan, Sequence[Tensor]]:
    q, weights = operands.q, operands.weights
    return _workspace(q, length, weights, [q.dtype if weights.pre_conv is None else torch.float32])


def _forward_band(operands: Operands, out: Tensor, band: Band, buffers: Sequence[Tensor]) -> None:
    q, k, v, stats, weights, documents, scale = operands
    keys, (scores, spare) = band.length, buffers
    probs_band = band.with_earlier(halo(weights.post_conv))
    scores_band = probs_band.with_earlier(halo(weights.pre_conv))
    # Few rows, and as many in every call, so that a kernel may be compiled for their number.
    is_step = band.right_aligned or (documents is None and q.shape[2] == weights.context + 1 < keys)
    qk_product(_rows(q, scores_band, keys), k, scores, documents, scores_band, scale)
    if weights.pre_conv is not None:
        (convolve_last_rows if is_step else convolve)(scores, weights.pre_conv, spare, documents, probs_band)
        scores, spare = spare, scores
    probs, stats, mixes = spare.view(q.dtype), stats[:, probs_band.first - keys :], weights.softmax_mixes
    is_fused = is_step and weights.post_conv is not None
    if has_stats := is_fused or ctas_per_row(probs_band, q.device) > 1:
        split_stats(scores, stats, weights.pre_mix, documents, probs_band, q.itemsize)
        mixes = None, mixes[1]
    if not is_fused:
        softmax(scores, probs, stats, mixes, documents, probs_band, has_stats=has_stats)
    if weights.post_conv is not None:
        if is_fused:
            convolve_last_rows(scores, weights.post_conv, probs, documents, band, stats)
        else:
            convolve(probs, weights.post_conv, convolved := scores.view(q.dtype), documents, band)
            probs = convolved
        if weights.post_mix is not None:
            mix(probs, weights.post_mix, None, None, documents, band)
    pv_product(probs, v, _rows(out, band, keys), documents, band, 1.0, add=False)


def backward(grad_out: Tensor, operands: Operands, needed: Sequence[bool]) -> list[Tensor]:
    """The gradients of q, k and v, and then of the weights for which `needed` is true."""
    q, k, v, _, weights, documents, _ = operands
    if q.numel() == 0:
        chosen = [weight for weight, need in zip(weights, needed, strict=True) if need and weight is not None]
        return [tensor.new_zeros(tensor.shape) for tensor in (q, k, v, *chosen)]
    if grad_out.stride(3) != 1:  # as after a sum; it would be read element by element, many times over
        grad_out = grad_out.contiguous()
    convolved = [] if weights.pre_conv is None else [torch.float32]
    after_softmax = [q.dtype] * (2 if weights.post_conv is None else 3)
    plan, buffers = _workspace(q, k.shape[2], weights, convolved + after_softmax)
    for_conv = functools.partial(conv_partials, has_documents=documents is not None)
    allocators: Sequence[Callable[[Tensor, Band], Tensor]] = 2 * (for_conv, mix_partials)
    wanted = [weight if need else None for weight, need in zip(weights, needed, strict=True)]
    partials = Weights(
        *(None if w is None else new(w, plan.largest) for new, w in zip(allocators, wanted, strict=True))
    )
    grads = [tensor.new_empty(tensor.shape) for tensor in (q, k, v)]
    for sequences, bands in plan.groups:
        group, incoming = operands.of(sequences), _some(grad_out, sequences)
        targets = [_some(grad, sequences) for grad in grads]
        totals = [_total_for(target, q.shape[1], len(bands) > 1) for target in targets]
        gradients = _Gradients(totals[0], totals[1], totals[2], partials, add=len(bands) > 1)
        for band in bands:
            _backward_band(incoming, group, gradients, band, list(buffers))
        for target, total in zip(targets, totals, strict=True):
            if total is not target:
                _reduce_into(total, target)
    return grads + [
        sum_partials(partial, weight)
        for partial, weight in zip(partials, weights, strict=True)
        if partial is not None and weight is not None
    ]


def _backward_band(
    grad_out: Tensor, operands: Operands, gradients: _Gradients, band: Band, free: list[Tensor]
) -> None:
    q, k, v, stats, weights, documents, scale = operands
    q_grad, k_grad, v_grad, partials, add = gradients
    keys = band.length
    probs_band = band.with_earlier(halo(weights.post_conv))
    scores_band = probs_band.with_earlier(halo(weights.pre_conv))
    q, grad_out = _rows(q, scores_band, keys), _rows(grad_out, band, keys)
    stats = stats[:, probs_band.first - keys :]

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
            add_conv_weight_grad(
                probs, grad, weights.post_conv, partials.post_conv, documents, band, of_scores=False
            )
        convolve_transposed(grad, weights.post_conv, result, documents, band)
        grad, mix_grads = result, (partials.pre_mix, None)
        softmax_backward(
            convolved, grad, stats, None, weights.softmax_mixes, mix_grads, documents, probs_band
        )

    if weights.pre_conv is not None:
        if partials.pre_conv is not None:
            add_conv_weight_grad(
                scores, grad, weights.pre_conv, partials.pre_conv, documents, probs_band, of_scores=True
            )
        convolve_transposed(grad, weights.pre_conv, probs, documents, probs_band)
        grad = probs
    pv_product(grad, k, _rows(q_grad, scores_band, keys), documents, scores_band, scale, add)
    dkv_product(grad, q, k_grad, documents, scores_band, scale, add)


def _workspace(
    q: Tensor, length: int, weights: Weights, others: Sequence[torch.dtype]
) -> tuple[Plan, Sequence[Tensor]]:
    """The bands, and their buffers: an fp32 one for the scores, and then the others."""
    batch, heads, queries, _ = q.shape
    dtypes = torch.float32, *others
    plan = plan_bands(batch, heads, queries, length, weights.context, sum(d.itemsize for d in dtypes))
    return plan, [q.new_empty(plan.buffer_size, dtype=dtype) for dtype in dtypes]


# Slicing costs the host microseconds, so these two skip a slice that would keep everything.
def _some(tensor: Tensor, sequences: slice) -> Tensor:
    return tensor if sequences.stop - sequences.start >= tensor.shape[0] else tensor[sequences]


def _rows(vectors: Tensor, band: Band, keys: int) -> Tensor:
    """From the band's first query on. The last query is at the last key."""
    return vectors if keys - band.first == vectors.shape[2] else vectors[:, :, band.first - keys :]


def _total_for(grad: Tensor, heads: int, banded: bool) -> Tensor:
    """Where several bands or query heads share a gradient, it is accumulated in fp32, for each query head."""
    if not banded and grad.shape[1] == heads:
        return grad
    allocate = grad.new_zeros if banded else grad.new_empty
    return allocate((grad.shape[0], heads, *grad.shape[2:]), dtype=torch.float32)


def _reduce_into(total: Tensor, grad: Tensor) -> None:
    grad.copy_(total if total.shape == grad.shape else total.unflatten(1, (grad.shape[1], -1)).sum(2))
