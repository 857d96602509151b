"""Sparse attention within an error budget: each head takes the order and the routes of least density.

The kernel estimates each error from a sample of the queries, and so chooses a little differently. Here every
error is exact.
"""

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kcli.references.video.reblock import (
    BLOCK,
    BlockLayout,
    at_least_fp32,
    for_each_head,
    hilbert_midpoint_sample_indices,
    layout_of,
    reblock,
)
from kcli.references.video.sparse import in_blocks, logit_variances, sparse_attention


class VideoStats(NamedTuple):
    """Each is [batch, heads]. Order 0 is `reblock`'s, and 1 is fixed tiles."""

    order: Tensor
    density: Tensor
    error: Tensor


def block_priorities(q_blocks: Tensor, k_blocks: Tensor, queries: Tensor, scale: float) -> Tensor:
    """[B, B] from [B, 64, D]: the log of what a key block's summary would cost a query block at most."""
    variances = logit_variances(queries - queries.mean(0), k_blocks, scale)
    shares = (scale * q_blocks[:, ::4] @ k_blocks.mean(1).T + variances / 2).log_softmax(2)
    return (shares.amax(1) + variances.clamp(min=1e-6).log()).fill_diagonal_(math.inf)


def route_of(is_routed: Tensor) -> Tensor:
    """From a mask [..., B, B]. −1 names no block."""
    return torch.where(is_routed, torch.arange(is_routed.shape[-1], device=is_routed.device), -1).int()


def sample_queries(q: Tensor, video_start: int, video_len: int) -> Tensor:
    """[batch, 1024, heads, D], scattered over the video."""
    return q[:, video_start + torch.arange(1024, device=q.device) * 2654435761 % video_len]


def _sparsest(
    q: Tensor, k: Tensor, v: Tensor, layout: BlockLayout, max_error: float, **options: Any
) -> tuple[float, float, Tensor]:
    """For one head: the least density, its error, and its route."""
    q, k, v, start = *map(at_least_fp32, (q, k, v)), options["video_start"]
    q_blocks = in_blocks(q[0, start:, 0], layout.q_perm[0, 0])
    k_blocks = in_blocks(k[0, start:, 0], layout.k_perm[0, 0])
    priorities = block_priorities(q_blocks, k_blocks, q_blocks.flatten(0, 1), options["scale"])
    options["queries"] = start + layout.q_perm[0, 0, : len(q_blocks) * BLOCK].long()
    options["sample"] = sample_queries(q, start, layout.q_perm.shape[2])
    thresholds = [*priorities.unique().flip(0).tolist()[:-1], -math.inf]

    def attend(threshold: float) -> Any:
        route = route_of(~(priorities < threshold))[None, None]
        return sparse_attention(q, k, v, layout, route=route, **options)

    dense = attend(-math.inf)

    def error(threshold: float) -> float:
        return float((attend(threshold) - dense).norm() / dense.norm())

    least = bisect.bisect_left(thresholds, True, hi=len(thresholds) - 1, key=lambda t: error(t) < max_error)
    is_routed = ~(priorities < thresholds[least])
    return (
        float(is_routed.float().mean()),
        0 if is_routed.all() else error(thresholds[least]),
        route_of(is_routed),
    )


def plan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grid: Sequence[int],
    *,
    max_error: float = 0.05,
    video_start: int = 0,
    key_lens: Tensor | None = None,
    scale: float | None = None,
    layout: BlockLayout | None = None,
) -> tuple[BlockLayout, Tensor, VideoStats]:
    """Each head's order and route."""
    batch, _, heads, head_dim = q.shape
    k, v, scale = for_each_head(k, heads), for_each_head(v, heads), head_dim**-0.5 if scale is None else scale
    layout = layout or reblock(q, k, grid, layout_reuse="q_from_k", video_start=video_start)
    curve = hilbert_midpoint_sample_indices(grid, math.prod(grid), q.device)[None, None]
    tiles, stats, routes = layout_of(curve, curve), torch.zeros(3, batch, heads, device=q.device), []
    for b, h in itertools.product(range(batch), range(heads)):
        head = q[b, None, :, h, None], k[b, None, :, h, None], v[b, None, :, h, None]
        key_len = None if key_lens is None else key_lens[b, None]
        own = layout_of(layout.q_perm[b, None, h, None], layout.k_perm[b, None, h, None])
        found = [
            _sparsest(*head, candidate, max_error, video_start=video_start, scale=scale, key_lens=key_len)
            for candidate in (own, tiles)
        ]
        order = int(found[1][0] < found[0][0])
        stats[:, b, h] = torch.tensor([order, *found[order][:2]])
        routes.append(found[order][2])
    q_perm, k_perm = (curve.where(stats[0, ..., None] == 1, perm) for perm in (layout.q_perm, layout.k_perm))
    route = torch.unflatten(torch.stack(routes), 0, (batch, heads))
    return layout_of(q_perm, k_perm), route, VideoStats(stats[0].int(), stats[1], stats[2])


def video_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grid: Sequence[int],
    *,
    max_error: float = 0.05,
    video_start: int = 0,
    key_lens: Tensor | None = None,
    scale: float | None = None,
    return_stats: bool = False,
    return_lse: bool = False,
    layout: BlockLayout | None = None,
) -> Any:
    """The video must have at least 64 tokens."""
    options: dict[str, Any] = {"video_start": video_start, "key_lens": key_lens, "scale": scale}
    chosen, route, stats = plan(q, k, v, grid, max_error=max_error, layout=layout, **options)
    sample = sample_queries(q, video_start, math.prod(grid))
    out, lse = sparse_attention(q, k, v, chosen, route=route, return_lse=True, sample=sample, **options)
    extras = [lse] * return_lse + [stats] * return_stats
    return (out, *extras) if extras else out
