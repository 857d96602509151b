"""The whole multi-token attention (arXiv 2504.00927), from q, k and v."""

import torch
from torch import Tensor
from torch.nn import functional as F

from kcli.references.mta import future_keys


def mta_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    pre_conv: Tensor | None = None,
    pre_mix: Tensor | None = None,
    post_conv: Tensor | None = None,
    post_mix: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """q [B, H, queries, D] holds the last positions of k and v, [B, Hkv, L, D]. The result has q's shape."""
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    future = future_keys(scores)
    if pre_conv is not None:
        scores = convolve(scores.masked_fill(future, 0), pre_conv)
    if pre_mix is not None:
        scores = mix(scores, pre_mix)
    probs = scores.masked_fill(future, -torch.inf).softmax(-1)
    if post_conv is not None:
        probs = convolve(probs, post_conv).masked_fill(future, 0)
    if post_mix is not None:
        probs = mix(probs, post_mix)
    return probs @ v


def convolve(matrix: Tensor, weight: Tensor) -> Tensor:
    """Each head by its own weight, [H, 1, cq, ck]: over this query and earlier ones, and keys either side."""
    heads, _, queries, keys = weight.shape
    return F.conv2d(F.pad(matrix, (keys // 2, keys // 2, queries - 1, 0)), weight, groups=heads)


def mix(matrix: Tensor, weight: Tensor) -> Tensor:
    """Head g becomes Σₕ weight[g, h] · head h."""
    return torch.einsum("gh,bhij->bgij", weight, matrix)


def gated_norm(out: Tensor, norm_weight: Tensor, gate_weight: Tensor, gate_bias: Tensor) -> Tensor:
    """What `MTAAttention` does to each head's result. The weights are [D], [1, D] and [1]."""
    normed = out * (out.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * norm_weight
    return normed * (normed @ gate_weight.T + gate_bias).sigmoid()
