"""`reblock`: a metric, every token's norm in it, and then a few rounds of directions, scores and cuts.

Only ids move. All heads and nodes share each launch, and the shapes alone determine the launches.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from kcli.kernels.runtime.arguments import check_choice
from kcli.kernels.runtime.device import launch_guard, upload
from kcli.kernels.runtime.operation import operation
from kcli.kernels.video.checks import check_fit, check_grid, check_tokens
from kcli.kernels.video.layout import BLOCK_TOKENS, BlockLayout, Video
from kcli.kernels.video.reblock.cut import ascending, first_order, invert, make_cuts
from kcli.kernels.video.reblock.directions import find_directions
from kcli.kernels.video.reblock.hilbert import cached_sample
from kcli.kernels.video.reblock.metric import (
    M2_SIDES,
    Metric,
    check_moment,
    feature_norms,
    identity_metric,
    sampled_metric,
)
from kcli.kernels.video.reblock.score import score_tokens
from kcli.kernels.video.reblock.tree import plan_tree

SIDES_BUILT = {"independent": ("query", "key"), "q_from_k": ("key",), "k_from_q": ("query",)}


def reblock(
    q: Tensor,
    k: Tensor,
    grid: Iterable[int],
    *,
    layout_reuse: str = "independent",
    m2_side: str = "both",
    moment: str = "raw",
    ridge: float = 1e-3,
    video_start: int = 0,
    key_lens: Tensor | None = None,
) -> BlockLayout:
    """Order each head's video tokens so that every block of 64 is alike in what attention sees.

    q and k are [batch, tokens, heads, D], whose T·H·W tokens from `video_start` on are the video of `grid`
    (T, H, W). docs/video.md describes the arguments.
    """
    q, k = check_tokens(q, key_lens, k=k)
    sides = check_grid(grid)
    check_fit(sides, video_start, q)
    if (video_len := math.prod(sides)) < BLOCK_TOKENS:
        raise ValueError(f"grid {sides} has {video_len} tokens, but must have at least {BLOCK_TOKENS}")
    check_choice("layout_reuse", layout_reuse, tuple(SIDES_BUILT))
    check_choice("m2_side", m2_side, M2_SIDES)
    check_moment(moment, ridge)

    orders = []
    for side in SIDES_BUILT[layout_reuse]:
        perm, inverse = (q.new_empty((len(q), q.shape[2], video_len), dtype=torch.int32) for _ in range(2))
        options = list(sides), int(video_start), side, m2_side, moment, float(ridge)
        _order_into(q.detach(), k.detach(), perm, inverse, *options)
        orders.append((perm, inverse))
    return BlockLayout(*orders[0], *orders[-1], int(video_start))


@operation("reblock", "perm", "inverse")
def _order_into(
    q: Tensor,
    k: Tensor,
    perm: Tensor,
    inverse: Tensor,
    grid: list[int],
    video_start: int,
    side: str,
    m2_side: str,
    moment: str,
    ridge: float,
) -> None:
    video = Video(video_start, perm.shape[2])
    q, k = video.of(q), video.of(k)
    with launch_guard("q", q):
        metric = side_metric(q, k, tuple(grid), side, m2_side, moment, ridge)
        perm.copy_(order_tokens(k if side == "key" else q, video.length, metric))
        invert(perm, inverse)


def side_metric(
    q: Tensor, k: Tensor, grid: tuple[int, ...], side: str, m2_side: str, moment: str, ridge: float = 1e-3
) -> Metric:
    if m2_side not in ("both", side):
        return identity_metric(q)
    sample = upload(cached_sample(grid, math.prod(grid) // BLOCK_TOKENS), q.device)
    return sampled_metric(q if side == "key" else k, q.shape[2], sample, moment, ridge, q.dtype)


def order_tokens(x: Tensor, video_len: int, metric: Metric) -> Tensor:
    """One side's permutation."""
    tree = plan_tree(video_len // BLOCK_TOKENS)
    table = upload(tree.table, x.device)
    norms = feature_norms(x, video_len, metric)
    order, sources = first_order(norms), ascending(norms, video_len // BLOCK_TOKENS * BLOCK_TOKENS)
    for round_ in tree.rounds:
        directions = find_directions(x, metric, order, table, round_)
        scores = score_tokens(x, norms, order, table, round_.nodes, directions)
        order = make_cuts(order, sources, scores, table, round_.levels)
        del directions, scores  # before the next round's are allocated
    return order
