"""Spark-H3's attention on reblocked tokens: exact on a block's route, and one key for each other block.

q, k and v are [batch, tokens, heads, D]. Where `queries` names some ids, only their rows are computed.
"""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from kcli.references.video.reblock import BLOCK, BlockLayout, at_least_fp32, for_each_head


def in_blocks(x: Tensor, perm: Tensor) -> Tensor:
    """[..., tokens from the video's first on, D] as [..., B, 64, D], without the tail and the context."""
    ids = perm[..., : perm.shape[-1] // BLOCK * BLOCK, None].long()
    return torch.unflatten(x.take_along_dim(ids, -2), -2, (-1, BLOCK))


def _start(layout: BlockLayout, video_start: int | None) -> int:
    return (getattr(layout, "video_start", None) or 0) if video_start is None else video_start


def block_means(x: Tensor, perm: Tensor, video_start: int) -> Tensor:
    """[batch, heads, B, D]."""
    video = for_each_head(x, perm.shape[1])[:, video_start:].transpose(1, 2)
    return at_least_fp32(in_blocks(video, perm)).mean(-2)


def route_length(blocks: int, density: float) -> int:
    return max(1, math.floor(density * blocks + 0.5))


def route_blocks(
    q: Tensor,
    k: Tensor,
    layout: BlockLayout,
    *,
    density: float = 0.1,
    video_start: int | None = None,
    key_lens: Tensor | None = None,
) -> Tensor:
    start = _start(layout, video_start)
    scores = block_means(q, layout.q_perm, start) @ block_means(k, layout.k_perm, start).mT
    best_first = scores.argsort(descending=True, stable=True)
    return best_first[..., : route_length(best_first.shape[-1], density)].sort().values.int()


def summaries(
    q_blocks: Tensor, k_blocks: Tensor, v_blocks: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """From [..., B, 64, D], each block as one key [..., B, D], one value, and what its logit gains."""
    mean_query = q_blocks.mean((-3, -2), keepdim=True)
    p = (scale * mean_query @ k_blocks.mT).softmax(-1)
    return (p @ k_blocks)[..., 0, :], (p @ v_blocks)[..., 0, :], -torch.xlogy(p, p).sum((-2, -1))


def logit_variances(deviations: Tensor, k_blocks: Tensor, scale: float) -> Tensor:
    """[B]: within each block, on average over some queries' deviations from the mean query."""
    return (scale * deviations @ k_blocks.mT).var(2, correction=0).mean(1)


def _sampled_summaries(
    sample: Tensor, k_blocks: Tensor, v_blocks: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`video_attention`'s. A block whose logits vary has more mass than the mean query shows."""
    keys, values, gains = summaries(sample[None], k_blocks, v_blocks, scale)
    return keys, values, gains + logit_variances(sample[:64] - sample.mean(0), k_blocks, scale).log1p() / 4


def _exactly_seen(
    q_inverse: Tensor, k_inverse: Tensor, route: Tensor, queries: Tensor, start: int, tokens: int
) -> tuple[Tensor, Tensor]:
    """For one head, whether a query attends exactly to each block [queries, B], and to each key."""
    blocks = len(route)

    def block_of(inverse: Tensor) -> Tensor:
        """B stands for the tail and the context."""
        return torch.nn.functional.pad(inverse // BLOCK, (start, tokens - start - len(inverse)), value=blocks)

    seen = torch.ones(blocks + 1, blocks + 1, dtype=torch.bool, device=route.device)
    seen[:blocks, :blocks] = False
    seen.scatter_(1, route.long().where((route >= 0) & (route < blocks), blocks), True)
    seen = seen[block_of(q_inverse)[queries]]
    return seen[:, :blocks], seen[:, block_of(k_inverse)]


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: BlockLayout,
    *,
    density: float = 0.1,
    scale: float | None = None,
    route: Tensor | None = None,
    video_start: int | None = None,
    key_lens: Tensor | None = None,
    return_lse: bool = False,
    queries: Tensor | None = None,
    sample: Tensor | None = None,
) -> Any:
    """With a `sample` of queries [batch, S, heads, D], the summaries are `video_attention`'s."""
    (batch, tokens, heads, head_dim), start = q.shape, _start(layout, video_start)
    k, v, scale = for_each_head(k, heads), for_each_head(v, heads), head_dim**-0.5 if scale is None else scale
    route = route_blocks(q, k, layout, density=density, video_start=start) if route is None else route
    queries = torch.arange(tokens, device=q.device) if queries is None else queries
    out = q.new_empty(batch, len(queries), heads, head_dim)
    lse = at_least_fp32(q.new_empty(batch, heads, len(queries)))
    for b, h in itertools.product(range(batch), range(heads)):
        q_perm, q_inverse, k_perm, k_inverse = (ids[b, h] for ids in layout)
        key_len = tokens if key_lens is None else max(0, int(key_lens[b]))
        query, key, value = q[b, :, h], k[b, :key_len, h], v[b, :key_len, h]
        logits = scale * query[queries] @ key.T
        if key_len >= start + len(q_perm):  # or else it is attended exactly
            sides = (query, q_perm), (key, k_perm), (value, k_perm)
            q_blocks, k_blocks, v_blocks = (in_blocks(x[start:], perm) for x, perm in sides)
            block_keys, block_values, gains = (
                summaries(q_blocks, k_blocks, v_blocks, scale)
                if sample is None
                else _sampled_summaries(sample[b, :, h], k_blocks, v_blocks, scale)
            )
            routed, exact = _exactly_seen(q_inverse, k_inverse, route[b, h], queries, start, tokens)
            block_logits = (scale * query[queries] @ block_keys.T + gains).masked_fill(routed, -math.inf)
            logits = torch.cat([logits.masked_fill(~exact[:, :key_len], -math.inf), block_logits], 1)
            value = torch.cat([value, block_values])
        out[b, :, h] = logits.softmax(1) @ value
        if return_lse:
            lse[b, h] = at_least_fp32(logits).logsumexp(1)
    return (out, lse) if return_lse else out


def recall(
    q: Tensor,
    k: Tensor,
    layout: BlockLayout,
    *,
    density: float = 0.1,
    scale: float | None = None,
    route: Tensor | None = None,
    video_start: int | None = None,
    queries: Tensor | None = None,
) -> Tensor:
    """[batch, heads]: the share of their true softmax mass that the video's queries attend to exactly."""
    (batch, tokens, heads, head_dim), start = q.shape, _start(layout, video_start)
    k, scale = for_each_head(k, heads), head_dim**-0.5 if scale is None else scale
    route = route_blocks(q, k, layout, density=density, video_start=start) if route is None else route
    queries = start + torch.arange(layout.q_perm.shape[-1], device=q.device) if queries is None else queries
    shares = at_least_fp32(q.new_empty(batch, heads))
    for b, h in itertools.product(range(batch), range(heads)):
        _, exact = _exactly_seen(
            layout.q_inverse[b, h], layout.k_inverse[b, h], route[b, h], queries, start, tokens
        )
        mass = (scale * at_least_fp32(q[b, queries, h]) @ at_least_fp32(k[b, :, h]).T).softmax(1)
        shares[b, h] = (mass * exact).sum(1).mean()
    return shares
