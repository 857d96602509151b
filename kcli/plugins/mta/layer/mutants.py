"""Mistakes that kernels for the whole multi-token attention make, for `verify --audit`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kcli.api import with_changed_input
from kcli.references import mta_attention
from kcli.references.mta.layer import attend, convolve, logits_of, mix
from kcli.references.mta.scores import future_keys


def _with_changed_weight(name: str, change: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    return with_changed_input(mta_attention, name, lambda weight: None if weight is None else change(weight))


def _without_first_tap(weight: Tensor) -> Tensor:
    return weight * (torch.arange(weight[0].numel(), device=weight.device) > 0).view_as(weight[0])


def _interleaved_kv_heads(q: Tensor, k: Tensor, v: Tensor, **weights: Any) -> Tensor:
    k, v = (tensor.repeat(1, q.shape[1] // k.shape[1], 1, 1) for tensor in (k, v))
    return mta_attention(q, k, v, **weights)


def _short_q_at_the_first_keys(q: Tensor, k: Tensor, v: Tensor, **weights: Any) -> Tensor:
    return mta_attention(q, k[:, :, : q.shape[2]], v[:, :, : q.shape[2]], **weights)


def _last_row_without_context(q: Tensor, **inputs: Any) -> Tensor:
    """As if a band began there, and did not compute the rows before it."""
    logits = logits_of(q[:, :, -1:], inputs["k"], inputs["pre_conv"], inputs["pre_mix"])
    last = attend(logits, inputs["v"], inputs["post_conv"], inputs["post_mix"])
    return torch.cat([mta_attention(q, **inputs)[:, :, :-1], last], dim=2)


def _in_one_document(mutant: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda **inputs: (mta_attention if "doc_ids" in inputs else mutant)(**inputs)


def _block_diagonal_mask(q: Tensor, k: Tensor, v: Tensor, doc_ids: Tensor, **weights: Any) -> Tensor:
    """It hides other documents' keys, but the convolutions still read their rows."""
    runs = (doc_ids != doc_ids.roll(1, 1)).cumsum(1)[:, None]
    is_padding = doc_ids[:, None, :, None] < 0
    q, k, v = (x.masked_fill(is_padding[:, :, -x.shape[2] :], 0) for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.double() @ k.double().mT * q.shape[3] ** -0.5
    hidden = future_keys(scores) | (runs[..., -q.shape[2] :, None] != runs[..., None, :])

    def stages(matrix: Tensor, conv: Tensor | None, mixing: Tensor | None) -> Tensor:
        matrix = matrix if conv is None else convolve(matrix.masked_fill(hidden, 0), conv.double())
        return matrix if mixing is None else mix(matrix, mixing.double())

    probs = stages(scores, weights["pre_conv"], weights["pre_mix"]).masked_fill(hidden, -torch.inf).softmax(3)
    probs = stages(probs, weights["post_conv"], weights["post_mix"]).masked_fill(hidden, 0)
    return (probs @ v.double()).to(q.dtype)


def _convolutions_leak(**inputs: Any) -> Tensor:
    return (_block_diagonal_mask if "doc_ids" in inputs else mta_attention)(**inputs)


def _scores_in_fp16(
    q: Tensor, k: Tensor, v: Tensor, pre_conv: Tensor | None, pre_mix: Tensor | None, **later: Tensor | None
) -> Tensor:
    logits = logits_of(q, k, pre_conv, pre_mix)
    return attend(logits + (logits.half() - logits).detach(), v, **later)


_CONV_FAULTS: dict[str, Callable[[Tensor], Tensor]] = {
    "mirrored along keys": lambda weight: weight.flip(3),
    "mirrored along queries": lambda weight: weight.flip(2),
    "without its first tap": _without_first_tap,
}

IN_A_STEP: dict[str, Callable[..., Tensor]] = {
    **{
        f"{name} {fault}": _with_changed_weight(name, change)
        for name in ("pre_conv", "post_conv")
        for fault, change in _CONV_FAULTS.items()
    },
    **{f"{name} transposed": _with_changed_weight(name, torch.t) for name in ("pre_mix", "post_mix")},
    "scores in fp16": _in_one_document(_scores_in_fp16),
    "interleaved KV heads": _interleaved_kv_heads,
    "short q at the first keys": _in_one_document(_short_q_at_the_first_keys),
    "band without its context": _in_one_document(_last_row_without_context),
}
MUTANTS = IN_A_STEP | {
    "convolutions leak between documents": _convolutions_leak,
    "documents ignored": lambda doc_ids=None, **inputs: mta_attention(**inputs),
}
