"""Other implementations of multi-token attention."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from kcli.api import Provider, Unsupported
from kcli.plugins.common import as_pair
from kcli.plugins.mta.slices import require_few_slices, sum_of_slices
from kcli.references.mta.scores import causal_sparsemax, future_keys


def _by_slices(
    probs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: int | tuple[int, int],
    padding: tuple[int, int],
    dilation: int | tuple[int, int],
    groups: int,
) -> Tensor:
    rows, cols = padding
    mixed = sum_of_slices(F.pad(probs, (cols, cols, rows, rows)), weight, stride, dilation)
    return mixed if bias is None else mixed + bias[:, None, None]


def _pytorch(conv2d: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """As one would write it for speed: the reference also pays for a padded copy and for rows of −inf."""

    def run(
        scores: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        padding: tuple[int, int],
        groups: int,
        causal_conv: bool,
        stride: int | tuple[int, int] = 1,
        dilation: int | tuple[int, int] = 1,
        sparse: bool = False,
    ) -> Tensor:
        if sparse:
            probs = causal_sparsemax(scores)
        else:
            probs = scores.masked_fill(future_keys(scores), -torch.inf).softmax(-1)
        reach = (weight.shape[2] - 1) * as_pair(dilation)[0]
        if causal_conv and padding[0] > reach:
            probs = F.pad(probs, (0, 0, 0, 2 * (padding[0] - reach)))
        mixed = conv2d(
            probs, weight, bias, stride, (reach if causal_conv else padding[0], padding[1]), dilation, groups
        )
        mixed = mixed[:, :, : mixed.shape[3]]
        return mixed.masked_fill(future_keys(mixed), 0)

    return run


def _liger(scores: Tensor, weight: Tensor, bias: Tensor | None, causal_conv: bool, **options: Any) -> Tensor:
    from liger_kernel.transformers.functional import liger_multi_token_attention

    if not causal_conv:
        raise Unsupported("since 0.8.7 its convolution is always causal")
    if options.get("sparse") and scores.dtype != torch.float32:
        raise Unsupported("its sparsemax takes only fp32")
    out: Tensor = liger_multi_token_attention(scores, weight, bias, **options)
    return out


def _without_empty_rows(**inputs: Tensor) -> dict[str, Tensor]:
    if inputs["scores"].isneginf().any():
        raise Unsupported("a row of −inf gives it NaN")
    return inputs


def _with_few_slices(**inputs: Tensor) -> dict[str, Tensor]:
    require_few_slices(inputs["weight"])
    return _without_empty_rows(**inputs)


EAGER = Provider(_pytorch(F.conv2d), _without_empty_rows)
COMPILED = {
    "conv2d": Provider(_pytorch(F.conv2d), _without_empty_rows, compile=True),
    "slices": Provider(_pytorch(_by_slices), _with_few_slices, compile=True),
}
LIGER = Provider(_liger, _without_empty_rows, requires="liger_kernel", gpu_only=True)
