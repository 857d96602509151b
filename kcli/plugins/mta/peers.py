"""Other implementations of multi-token attention."""

import torch
from torch import Tensor
from torch.nn import functional as F

from kcli.api import Provider, Unsupported
from kcli.references.mta import future_keys


def _pytorch(
    scores: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: tuple[int, int],
    groups: int,
    causal_conv: bool,
) -> Tensor:
    """As one would write it for speed: the reference also pays for a padded copy and for rows of −inf."""
    probs = scores.masked_fill(future_keys(scores), -torch.inf).softmax(-1)
    reach = weight.shape[2] - 1
    if causal_conv and padding[0] > reach:
        probs = F.pad(probs, (0, 0, 0, 2 * (padding[0] - reach)))
    mixed = F.conv2d(
        probs, weight, bias, padding=(reach if causal_conv else padding[0], padding[1]), groups=groups
    )
    mixed = mixed[:, :, : mixed.shape[3]]
    return mixed.masked_fill(future_keys(mixed), 0)


def _liger(
    scores: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: tuple[int, int],
    groups: int,
    causal_conv: bool,
) -> Tensor:
    from liger_kernel.transformers.functional import liger_multi_token_attention

    if not causal_conv:
        raise Unsupported("since 0.8.7 its convolution is always causal")
    out: Tensor = liger_multi_token_attention(scores, weight, bias, padding=padding, groups=groups)
    return out


def _without_empty_rows(**inputs: Tensor) -> dict[str, Tensor]:
    if inputs["scores"].isneginf().any():
        raise Unsupported("a row of −inf gives it NaN")
    return inputs


EAGER = Provider(_pytorch, _without_empty_rows)
COMPILED = Provider(_pytorch, _without_empty_rows, compile=True)
LIGER = Provider(_liger, _without_empty_rows, requires="liger_kernel", gpu_only=True)
