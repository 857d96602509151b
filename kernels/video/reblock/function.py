"""`reblock`: a metric, every token's norm in it, and then a few rounds of directions, scores and cuts.

Only ids move. All heads and nodes share each launch, and the shapes alone determine the launches.
"""

import math
from collections.abc import Iterable

from torch import Tensor

from kcli.kernels.runtime.arguments import check_choice
from kcli.kernels.runtime.device import launch_guard, upload
from kcli.kernels.runtime.operation import outside_graphs
from kcli.kernels.video.layout import BLOCK_TOKENS, BlockLayout, check_alike
from kcli.kernels.video.reblock.cut import ascending, first_order, invert, make_cuts
from kcli.kernels.video.reblock.directions import find_directions
from kcli.kernels.video.reblock.hilbert import cached_sample, check_grid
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


@outside_graphs
def reblock(
    q: Tensor,
    k: Tensor,
    grid: Iterable[int],
    *,
    layout_reuse: str = "independent",
    m2_side: str = "both",
    moment: str = "raw",
    ridge: float = 1e-3,
) -> BlockLayout:
    """Order each head's video tokens so that every block of 64 is alike in what attention sees.

    q and k are [batch, tokens, heads, D], whose first T·H·W tokens are the video of `grid` (T, H, W).
    docs/kernels.md describes the arguments.
    """
    check_alike(q=q, k=k)
    sides = check_grid(grid)
    video_len = math.prod(sides)
    if video_len > q.shape[1]:
        raise ValueError(
            f"grid {sides} has {video_len} tokens, but q has only {q.shape[1]}: "
            f"its shape {list(q.shape)} is read as [batch, tokens, heads, head_dim]"
        )
    if video_len < BLOCK_TOKENS:
        raise ValueError(f"grid {sides} has {video_len} tokens, but must have at least {BLOCK_TOKENS}")
    check_choice("layout_reuse", layout_reuse, tuple(SIDES_BUILT))
    check_choice("m2_side", m2_side, M2_SIDES)
    check_moment(moment, ridge)

    with launch_guard("q", q):
        orders = [
            order_tokens(
                k if side == "key" else q, video_len, side_metric(q, k, sides, side, m2_side, moment, ridge)
            )
            for side in SIDES_BUILT[layout_reuse]
        ]
    return BlockLayout(*orders[0], *orders[-1])


def side_metric(
    q: Tensor, k: Tensor, grid: tuple[int, ...], side: str, m2_side: str, moment: str, ridge: float = 1e-3
) -> Metric:
    if m2_side not in ("both", side):
        return identity_metric(q)
    sample = upload(cached_sample(grid, math.prod(grid) // BLOCK_TOKENS), q.device)
    return sampled_metric(q if side == "key" else k, sample, moment, ridge, q.dtype)


def order_tokens(x: Tensor, video_len: int, metric: Metric) -> tuple[Tensor, Tensor]:
    """One side's permutation and its inverse."""
    tree = plan_tree(video_len // BLOCK_TOKENS)
    table = upload(tree.table, x.device)
    norms = feature_norms(x, video_len, metric)
    order, sources = first_order(norms), ascending(norms, video_len // BLOCK_TOKENS * BLOCK_TOKENS)
    for round_ in tree.rounds:
        directions = find_directions(x, metric, order, table, round_)
        scores = score_tokens(x, norms, order, table, round_.nodes, directions)
        order = make_cuts(order, sources, scores, table, round_.levels)
        del directions, scores  # before the next round's are allocated
    return order, invert(order)
