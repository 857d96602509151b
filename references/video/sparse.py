"""Spark-H3's attention on reblocked tokens: exact on a block's route, and one key for each other block.

q, k and v are [batch, tokens, heads, D]. Where `queries` names some ids, only their rows are computed.
"""

import itertools
import math

import torch
from torch import Tensor

from kcli.references.video.reblock import BLOCK, BlockLayout, at_least_fp32


def in_blocks(x: Tensor, perm: Tensor) -> Tensor:
    """[..., tokens, D] as [..., B, 64, D], without the tail and the context."""
    ids = perm[..., : perm.shape[-1] // BLOCK * BLOCK, None].long()
    return torch.unflatten(x.take_along_dim(ids, -2), -2, (-1, BLOCK))


def route_scores(q: Tensor, k: Tensor, layout: BlockLayout) -> Tensor:
    """[batch, heads, query blocks, key blocks]."""
    q_means = at_least_fp32(in_blocks(q.transpose(1, 2), layout.q_perm)).mean(-2)
    k_means = at_least_fp32(in_blocks(k.transpose(1, 2), layout.k_perm)).mean(-2)
    return q_means @ k_means.mT


def route_length(blocks: int, density: float) -> int:
    return max(1, math.floor(density * blocks + 0.5))


def route_blocks(q: Tensor, k: Tensor, layout: BlockLayout, *, density: float = 0.1) -> Tensor:
    best_first = route_scores(q, k, layout).argsort(descending=True, stable=True)
    return best_first[..., : route_length(best_first.shape[-1], density)].sort().values.int()


def summaries(
    q_blocks: Tensor, k_blocks: Tensor, v_blocks: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """From [..., B, 64, D], each block as one key [..., B, D], one value, and what its logit gains."""
    mean_query = q_blocks.mean((-3, -2), keepdim=True)
    p = (scale * mean_query @ k_blocks.mT).softmax(-1)
    return (p @ k_blocks)[..., 0, :], (p @ v_blocks)[..., 0, :], -torch.xlogy(p, p).sum((-2, -1))


def _exactly_seen(
    q_inverse: Tensor, k_inverse: Tensor, route: Tensor, queries: Tensor, tokens: int
) -> tuple[Tensor, Tensor]:
    """For one head, whether a query attends exactly to each block [queries, B], and to each key."""
    blocks = len(route)

    def block_of(inverse: Tensor) -> Tensor:
        """B stands for the tail and the context."""
        return torch.cat([inverse // BLOCK, inverse.new_full([tokens - len(inverse)], blocks)])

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
    queries: Tensor | None = None,
) -> Tensor:
    batch, tokens, heads, head_dim = q.shape
    scale = head_dim**-0.5 if scale is None else scale
    route = route_blocks(q, k, layout, density=density) if route is None else route
    queries = torch.arange(tokens, device=q.device) if queries is None else queries
    out = q.new_empty(batch, len(queries), heads, head_dim)
    for b, h in itertools.product(range(batch), range(heads)):
        q_perm, q_inverse, k_perm, k_inverse = (ids[b, h] for ids in layout)
        query, key, value = q[b, :, h], k[b, :, h], v[b, :, h]
        block_keys, block_values, gains = summaries(
            in_blocks(query, q_perm), in_blocks(key, k_perm), in_blocks(value, k_perm), scale
        )
        routed, exact = _exactly_seen(q_inverse, k_inverse, route[b, h], queries, tokens)
        key_logits = (scale * query[queries] @ key.T).masked_fill(~exact, -math.inf)
        block_logits = (scale * query[queries] @ block_keys.T + gains).masked_fill(routed, -math.inf)
        out[b, :, h] = torch.cat([key_logits, block_logits], 1).softmax(1) @ torch.cat([value, block_values])
    return out


def recall(
    q: Tensor,
    k: Tensor,
    layout: BlockLayout,
    *,
    density: float = 0.1,
    scale: float | None = None,
    route: Tensor | None = None,
    queries: Tensor | None = None,
) -> Tensor:
    """[batch, heads]: the share of their true softmax mass that the video's queries attend to exactly."""
    batch, tokens, heads, head_dim = q.shape
    scale = head_dim**-0.5 if scale is None else scale
    route = route_blocks(q, k, layout, density=density) if route is None else route
    queries = torch.arange(layout.q_perm.shape[-1], device=q.device) if queries is None else queries
    shares = at_least_fp32(q.new_empty(batch, heads))
    for b, h in itertools.product(range(batch), range(heads)):
        _, exact = _exactly_seen(layout.q_inverse[b, h], layout.k_inverse[b, h], route[b, h], queries, tokens)
        mass = (scale * at_least_fp32(q[b, queries, h]) @ at_least_fp32(k[b, :, h]).T).softmax(1)
        shares[b, h] = (mass * exact).sum(1).mean()
    return shares
