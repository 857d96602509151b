"""The whole multi-token attention (arXiv 2504.00927), from q, k and v."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from kcli.references.mta.scores import future_keys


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
    doc_ids: Tensor | None = None,
) -> Tensor:
    """q [B, H, queries, D] holds the last positions of k and v, [B, Hkv, L, D]. The result has q's shape.

    With `doc_ids` [B, L], each document is computed alone, and padding gives zeros.
    """
    context = sum(conv.shape[2] - 1 for conv in (pre_conv, post_conv) if conv is not None)
    if 0 < q.shape[2] < k.shape[2] and q.shape[2] <= context:
        raise ValueError(
            f"q is shorter than k, and so must also hold the {context} queries before a row's own"
        )
    weights = pre_conv, pre_mix, post_conv, post_mix
    if doc_ids is None:
        return _one_document(q, k, v, weights, scale)
    first_query = k.shape[2] - q.shape[2]
    out = q.masked_fill(doc_ids[:, None, first_query:, None] < 0, 0)  # the documents' rows are replaced
    for sequence, start, end in documents_of(doc_ids):
        if end > first_query:
            one = slice(sequence, sequence + 1), slice(None)
            rows, keys = (
                (*one, slice(max(start - first_query, 0), end - first_query)),
                (*one, slice(start, end)),
            )
            out[rows] = _one_document(q[rows], k[keys], v[keys], weights, scale)
    return out


def documents_of(doc_ids: Tensor) -> Iterator[tuple[int, int, int]]:
    """The sequence, the start and the end of each run of equal ids that is not padding."""
    for sequence, ids in enumerate(doc_ids.tolist()):
        end = 0
        for doc_id, run in itertools.groupby(ids):
            start, end = end, end + len(list(run))
            if doc_id >= 0:
                yield sequence, start, end


def _one_document(
    q: Tensor, k: Tensor, v: Tensor, weights: Sequence[Tensor | None], scale: float | None
) -> Tensor:
    pre_conv, pre_mix, post_conv, post_mix = weights
    # As in fused attention, scores stay in fp32: the softmax turns their absolute error into a relative one.
    precise = torch.promote_types(q.dtype, torch.float32)
    with torch.autocast(q.device.type, enabled=False):
        logits = logits_of(q.to(precise), k.to(precise), pre_conv, pre_mix, scale)
    # A NaN or an infinity spoils the rows that see it. In the product it would meet earlier rows' zeros too.
    finite = v.isfinite()
    spoilt = (~finite).cumsum(2)[:, :, k.shape[2] - q.shape[2] :] > 0
    out = attend(logits, v.where(finite, 0), post_conv, post_mix)
    return out.masked_fill(_for_each_head(spoilt, q.shape[1]), torch.nan)


def logits_of(
    q: Tensor, k: Tensor, pre_conv: Tensor | None, pre_mix: Tensor | None, scale: float | None = None
) -> Tensor:
    """What the softmax takes, in q's dtype."""
    scores = q @ _for_each_head(k, q.shape[1]).mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if pre_conv is not None:
        scores = convolve(scores.masked_fill(future_keys(scores), 0), pre_conv.to(q.dtype))
    return scores if pre_mix is None else mix(scores, pre_mix.to(q.dtype))


def attend(logits: Tensor, v: Tensor, post_conv: Tensor | None, post_mix: Tensor | None) -> Tensor:
    future = future_keys(logits)
    probs = logits.masked_fill(future, -torch.inf).softmax(-1).to(v.dtype)
    if post_conv is not None:
        probs = convolve(probs, post_conv).masked_fill(future, 0)
    if post_mix is not None:
        probs = mix(probs, post_mix)
    return probs @ _for_each_head(v, logits.shape[1])


def _for_each_head(vectors: Tensor, heads: int) -> Tensor:
    return vectors.repeat_interleave(heads // vectors.shape[1], dim=1)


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
