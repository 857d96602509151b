"""Mistakes that multi-token attention kernels make, for `verify --audit`."""

import math
from typing import Any

import torch
from torch import Tensor

from kcli.api import with_changed_input
from kcli.references.mta.scores import multi_token_attention


def _without_last_key(scores: Tensor) -> Tensor:
    """In the last row only, where one key weighs least."""
    is_last = torch.arange(scores.shape[-1], device=scores.device) == scores.shape[-1] - 1
    return scores.masked_fill(is_last & is_last[:, None], -math.inf) if scores.shape[-1] > 1 else scores


def _unmasked_bias(**inputs: Any) -> Tensor:
    out = multi_token_attention(**inputs)
    return out if inputs["bias"] is None else out + inputs["bias"][:, None, None].expand_as(out).triu(1)


def _always_softmax(sparse: bool = False, **inputs: Any) -> Tensor:
    return multi_token_attention(**inputs)


MUTANTS = {
    "dropped last key": with_changed_input(multi_token_attention, "scores", _without_last_key),
    "mirrored kernel": with_changed_input(multi_token_attention, "weight", lambda weight: weight.flip(3)),
    "other row alignment": with_changed_input(
        multi_token_attention, "causal_conv", lambda causal: not causal
    ),
    "no bias": with_changed_input(
        multi_token_attention, "bias", lambda bias: None if bias is None else bias * 0
    ),
    "softmax for sparsemax": _always_softmax,
    "bias above the diagonal": _unmasked_bias,
}
