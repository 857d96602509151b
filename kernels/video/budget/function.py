"""`video_attention`: sparse attention whose error the caller chooses."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kcli.kernels.common.softmax import LOG2_E
from kcli.kernels.runtime.arguments import check_flag, check_number
from kcli.kernels.runtime.device import launch_guard
from kcli.kernels.runtime.operation import operation
from kcli.kernels.video.budget.search import Order, Plan, find_plan
from kcli.kernels.video.checks import check_fit, check_grid, check_layout, check_scale, check_tokens
from kcli.kernels.video.layout import BLOCK_TOKENS, BlockLayout, Video
from kcli.kernels.video.sparse.block_mask import block_mask
from kcli.kernels.video.sparse.launch import Results, attend, new_results
from kcli.kernels.video.sparse.pack import new_packed, pack


class VideoStats(NamedTuple):
    """Each is [batch, heads], on the device."""

    order: Tensor
    """int32: 0 for `reblock`'s order, and 1 for fixed tiles."""
    density: Tensor
    """The share of the pairs of blocks that were attended exactly. 1 is dense."""
    error: Tensor
    """The relative L2 error of the sampled queries."""


def check_max_error(max_error: float) -> float:
    if not 0 <= (number := check_number("max_error", max_error)) < 1:
        raise ValueError(f"max_error is {max_error}, but must be at least 0 and below 1: 5% is 0.05")
    return number


def can_be_sparse(grid: tuple[int, ...], max_error: float) -> bool:
    return max_error > 0 and math.prod(grid) >= 2 * BLOCK_TOKENS


def video_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grid: Iterable[int],
    *,
    max_error: float = 0.05,
    video_start: int = 0,
    key_lens: Tensor | None = None,
    scale: float | None = None,
    return_stats: bool = False,
    return_lse: bool = False,
    layout: BlockLayout | Order | None = None,
) -> Any:
    """Attention in which each head is as sparse as a relative L2 error of `max_error` allows. Not causal.

    q, k, v and the result are [batch, tokens, heads, D], whose T·H·W tokens from `video_start` on are the
    video of `grid` (T, H, W). The LSE and then a `VideoStats` follow on request. See docs/video.md.
    """
    q, k, v = check_tokens(q, key_lens, k=k, v=v)
    sides = check_grid(grid)
    check_fit(sides, video_start, q)
    if layout is not None:
        check_layout(layout, q, video_start)
        if layout.q_perm.shape[2] != math.prod(sides):
            raise ValueError(
                f"layout orders {layout.q_perm.shape[2]} tokens, but grid {sides} has {math.prod(sides)}"
            )
    options = list(sides), int(video_start), check_max_error(max_error), check_scale(scale, q)
    out, lse = new_results(q, check_flag("return_lse", return_lse))
    stats = None
    if check_flag("return_stats", return_stats):
        stats = q.new_empty((len(VideoStats._fields), len(q), q.shape[2]), dtype=torch.float32)
    q_perm, k_perm = (None, None) if layout is None else (layout.q_perm, layout.k_perm)
    _attend_into(q, k, v, q_perm, k_perm, key_lens, out, lse, stats, *options)
    if stats is None:
        return out if lse is None else (out, lse)
    order, density, error = stats.detach()
    return out, *(() if lse is None else (lse,)), VideoStats(order.int(), density, error)


@operation("video_attention", "out", "lse", "stats")
def _attend_into(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_perm: Tensor | None,
    k_perm: Tensor | None,
    key_lens: Tensor | None,
    out: Tensor,
    lse: Tensor | None,
    stats: Tensor | None,
    grid: list[int],
    video_start: int,
    max_error: float,
    scale: float,
) -> None:
    video = Video(video_start, math.prod(grid), None if key_lens is None else key_lens.contiguous())
    given = None if q_perm is None or k_perm is None else Order(q_perm.contiguous(), k_perm.contiguous())
    scale_log2 = scale * LOG2_E.value
    with launch_guard("q", q), torch.no_grad():
        if q.numel() == 0:
            return
        if can_be_sparse(tuple(grid), max_error):
            plan = find_plan(q, k, v, tuple(grid), given, video, scale_log2, max_error)
        else:
            video = Video(0, 0, video.key_lens)
            plan = _dense_plan(q, k, v, video, scale_log2)
        mask = block_mask(plan.packed.gains, plan.priorities, plan.thresholds)
        attend(q, plan.q_perm, plan.packed, mask, video, scale_log2, Results(out, lse))
        if stats is not None:
            density = (
                mask.kv_counts[..., 1].sum(2) / video.blocks**2
                if video.blocks
                else torch.ones_like(plan.errors)
            )
            stats.copy_(torch.stack([plan.is_tiled, density, plan.errors]))


def _dense_plan(q: Tensor, k: Tensor, v: Tensor, no_video: Video, scale_log2: float) -> Plan:
    """All tokens are context."""
    packed, zeros = new_packed(q, no_video), q.new_zeros((len(q), q.shape[2]), dtype=torch.float32)
    no_perm = packed.gains.int()
    pack(k, v, no_perm, zeros, no_video, scale_log2, packed)
    return Plan(no_perm, packed, packed.gains.half(), zeros, zeros, zeros)
