"""`route_blocks` and `sparse_attention`: the public calls at a density that the caller chooses."""

from typing import Any

import torch
from torch import Tensor

from kcli.kernels.common.softmax import LOG2_E
from kcli.kernels.runtime.arguments import INDEX_DTYPES, check_flag, check_tensor
from kcli.kernels.runtime.device import launch_guard
from kcli.kernels.runtime.operation import operation
from kcli.kernels.video.checks import check_density, check_layout, check_scale, check_tokens
from kcli.kernels.video.layout import BLOCK_TOKENS, BlockLayout, Video
from kcli.kernels.video.sparse.block_mask import block_mask
from kcli.kernels.video.sparse.launch import Results, attend, new_results
from kcli.kernels.video.sparse.pack import new_packed, pack
from kcli.kernels.video.sparse.route import best_blocks, block_means, route_length


def route_blocks(
    q: Tensor,
    k: Tensor,
    layout: BlockLayout,
    *,
    density: float = 0.1,
    video_start: int | None = None,
    key_lens: Tensor | None = None,
) -> Tensor:
    """int32 [batch, heads, B, n]: for each query block its n = max(1, ⌊density·B + ½⌋) key blocks, ascending.

    q and k are [batch, tokens, heads, D], and `layout` is `reblock`'s.
    """
    q, k = check_tokens(q, key_lens, k=k)
    start = check_layout(layout, q, video_start)
    route = _new_route(layout.q_perm, check_density(density))
    _route_into(q.detach(), k.detach(), layout.q_perm, layout.k_perm, route, start)
    return route


def _new_route(perm: Tensor, density: float) -> Tensor:
    batch, heads, video_len = perm.shape
    blocks = video_len // BLOCK_TOKENS
    return perm.new_empty((batch, heads, blocks, route_length(blocks, density)), dtype=torch.int32)


@operation("route_blocks", "route")
def _route_into(
    q: Tensor, k: Tensor, q_perm: Tensor, k_perm: Tensor, route: Tensor, video_start: int
) -> None:
    video = Video(video_start, q_perm.shape[2])
    with launch_guard("q", q):
        q_means = block_means(video.of(q), q_perm.contiguous())
        best_blocks(q_means, block_means(video.of(k), k_perm.contiguous()), route)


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
) -> Any:
    """Attention that is exact on each block's route, and sees every other block as one key. Not causal.

    q, k, v and the result are [batch, tokens, heads, D] in their original order, and `layout` is `reblock`'s.
    docs/video.md describes the arguments.
    """
    q, k, v = check_tokens(q, key_lens, k=k, v=v)
    start = check_layout(layout, q, video_start)
    density, scale = check_density(density), check_scale(scale, q)
    if route is not None:
        batch, heads, video_len = layout.q_perm.shape
        check_tensor(
            "route", route, (batch, heads, video_len // BLOCK_TOKENS, "length"), INDEX_DTYPES, q.device
        )
    out, lse = new_results(q, check_flag("return_lse", return_lse))
    _attend_into(q, k, v, layout.q_perm, layout.k_perm, route, key_lens, out, lse, start, density, scale)
    return out if lse is None else (out, lse)


@operation("sparse_attention", "out", "lse")
def _attend_into(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_perm: Tensor,
    k_perm: Tensor,
    route: Tensor | None,
    key_lens: Tensor | None,
    out: Tensor,
    lse: Tensor | None,
    video_start: int,
    density: float,
    scale: float,
) -> None:
    video = Video(video_start, q_perm.shape[2], None if key_lens is None else key_lens.contiguous())
    q_perm, k_perm, scale_log2 = q_perm.contiguous(), k_perm.contiguous(), scale * LOG2_E.value
    with launch_guard("q", q):
        if q.numel() == 0:
            return
        q_means = block_means(video.of(q), q_perm)
        if route is None:
            route = _new_route(q_perm, density)
            best_blocks(q_means, block_means(video.of(k), k_perm), route)
        packed = new_packed(q, video)
        pack(k, v, k_perm, q_means.mean(2), video, scale_log2, packed)
        attend(q, q_perm, packed, block_mask(packed.gains, route), video, scale_log2, Results(out, lse))
