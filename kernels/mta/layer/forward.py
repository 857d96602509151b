"""The forward pass: the kernels in order, for one band after another.

A band's result needs a halo of earlier rows of probabilities, and those need a halo of scores.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from kcli.kernels.mta.layer.bands import Band, Plan
from kcli.kernels.mta.layer.convolve import convolve
from kcli.kernels.mta.layer.convolve_last_rows import can_unroll, convolve_last_rows
from kcli.kernels.mta.layer.mix import ctas_per_row, mix
from kcli.kernels.mta.layer.operands import Operands, halo, rows_of, some, workspace
from kcli.kernels.mta.layer.products import pv_product
from kcli.kernels.mta.layer.qk import qk_product
from kcli.kernels.mta.layer.softmax import softmax
from kcli.kernels.mta.layer.split_stats import split_stats


def forward_pass(operands: Operands) -> Tensor:
    out = operands.q.new_empty(operands.q.shape)
    if out.numel() == 0:
        return out
    plan, buffers = _forward_workspace(operands, operands.k.shape[2])
    for sequences, bands in plan.groups:
        group = operands.of(sequences)
        for band in bands:
            _forward_band(group, some(out, sequences), band, buffers)
    return out


def last_row(operands: Operands, out: Tensor, length: int) -> None:
    """Of sequences that are left-padded to this length. k and v hold no padding."""
    plan, buffers = _forward_workspace(operands, length)
    for sequences, (last_band, *_) in plan.groups:
        band = last_band._replace(first=length - 1, right_aligned=True)
        _forward_band(operands.of(sequences), some(out, sequences), band, buffers)


def _forward_workspace(operands: Operands, length: int) -> tuple[Plan, Sequence[Tensor]]:
    q, weights = operands.q, operands.weights
    return workspace(q, length, weights, [q.dtype if weights.pre_conv is None else torch.float32])


def _is_step(operands: Operands, band: Band) -> bool:
    """A step of generation has as many rows in every call, so a kernel may be compiled for their number."""
    has_one_new_row = operands.q.shape[2] == operands.weights.context + 1 < band.length
    return band.right_aligned or (has_one_new_row and operands.documents is None)


def _forward_band(operands: Operands, out: Tensor, band: Band, buffers: Sequence[Tensor]) -> None:
    q, k, v, stats, weights, documents, scale = operands
    scores, spare = buffers
    probs_band = band.with_earlier(halo(weights.post_conv))
    scores_band = probs_band.with_earlier(halo(weights.pre_conv))
    unrolled = _is_step(operands, band) and all(map(can_unroll, (weights.pre_conv, weights.post_conv)))

    qk_product(rows_of(q, scores_band), k, scores, documents, scores_band, scale)
    if weights.pre_conv is not None:
        (convolve_last_rows if unrolled else convolve)(scores, weights.pre_conv, spare, documents, probs_band)
        scores, spare = spare, scores
    probs, stats = spare.view(q.dtype), stats[:, probs_band.first - band.length :]
    if unrolled and weights.post_conv is not None:
        split_stats(scores, stats, weights.pre_mix, documents, probs_band, q.itemsize)
        convolve_last_rows(scores, weights.post_conv, probs, documents, band, stats)
    else:
        pre_mix, post_mix = weights.softmax_mixes
        if is_split := ctas_per_row(probs_band, q.device) > 1:
            split_stats(scores, stats, pre_mix, documents, probs_band, q.itemsize)
            pre_mix = None
        softmax(scores, probs, stats, (pre_mix, post_mix), documents, probs_band, has_stats=is_split)
        if weights.post_conv is not None:
            convolve(probs, weights.post_conv, convolved := scores.view(q.dtype), documents, band)
            probs = convolved
    if weights.post_conv is not None and weights.post_mix is not None:
        mix(probs, weights.post_mix, None, None, documents, band)
    pv_product(probs, v, rows_of(out, band), documents, band, 1.0, add=False)
