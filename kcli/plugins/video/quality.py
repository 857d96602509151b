"""The price of sparsity, measured on an even sample of the video's queries."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from kcli import references
from kcli.references.video.reblock import BlockLayout, layout_of

_QUERIES = 1024


def _queries(grid: Sequence[int], device: torch.device) -> Tensor:
    return references.hilbert_midpoint_sample_indices(grid, min(_QUERIES, math.prod(grid)), device)


def recall(
    q: Tensor, k: Tensor, grid: Sequence[int], layout: BlockLayout, route: Tensor | None = None
) -> float:
    """At density 0.1, unless a route is given."""
    return float(references.recall(q, k, layout, route=route, queries=_queries(grid, q.device)).mean())


def fixed_layout(order: Tensor, like: Tensor) -> BlockLayout:
    perm = order.expand(like.shape[0], like.shape[2], -1)
    return layout_of(perm, perm)


def recall_of_fixed_orders(q: Tensor, k: Tensor, grid: Sequence[int]) -> dict[str, float]:
    """Of two orders that cost nothing to build."""
    curve = references.hilbert_midpoint_sample_indices(grid, math.prod(grid), q.device)
    orders = {"Hilbert": curve, "raster": curve.sort().values}
    return {f"{name} recall": recall(q, k, grid, fixed_layout(order, q)) for name, order in orders.items()}


def error_against_dense(out: Tensor, q: Tensor, k: Tensor, v: Tensor, grid: Sequence[int]) -> float:
    """‖out − dense‖ / ‖dense‖."""
    queries, by_head = _queries(grid, q.device), []
    for head in range(q.shape[2]):
        logits = q[:, queries, head].float() @ k[:, :, head].float().mT * q.shape[3] ** -0.5
        by_head.append(logits.softmax(-1) @ v[:, :, head].float())
    dense = torch.stack(by_head, 2)
    return float((out[:, queries] - dense).norm() / dense.norm())
