"""The stage `budget`: `video_attention`, whose orders and routes are its own choice.

The output must be exact for those choices, and they must keep the budget over all queries.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from kcli import references
from kcli.api import Inputs, Provider, Stage, Wrong, with_changed_input
from kcli.kernels import video_attention
from kcli.kernels.common.softmax import LOG2_E
from kcli.kernels.video.budget.function import can_be_sparse
from kcli.kernels.video.budget.search import find_plan
from kcli.kernels.video.layout import Video
from kcli.plugins.video.case import SCENE_NOTE, draw
from kcli.plugins.video.checks import check_permutation
from kcli.plugins.video.sparse import peers
from kcli.plugins.video.sparse.case import Case, part
from kcli.references.video import budget
from kcli.references.video.reblock import BLOCK, layout_of

_SEARCHED_TOKENS = 2048  # the reference's exact search is too slow for more, so it then chooses to be dense


def _inputs(case: Case, device: torch.device) -> Inputs:
    given = draw(case, device, "qkv")
    return {name: given[name] for name in (*"qkv", "grid", "video_start")} | {"max_error": case.max_error}


def _reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grid: tuple[int, ...],
    video_start: int,
    max_error: float,
    queries: Tensor | None = None,
    **chosen: Tensor,
) -> tuple[Tensor, ...]:
    if chosen:
        q_perm, k_perm, route = chosen["q_perm"], chosen["k_perm"], chosen["route"]
    elif q.shape[1] > _SEARCHED_TOKENS:
        q_perm, k_perm, route = peers.every_block_routed(q, grid)
    else:
        layout, route, _ = budget.plan(q, k, v, grid, max_error=max_error, video_start=video_start)
        q_perm, k_perm = layout.q_perm, layout.k_perm
    sample = budget.sample_queries(q, video_start, math.prod(grid))
    options: Inputs = {"route": route, "video_start": video_start, "queries": queries, "sample": sample}
    return references.sparse_attention(q, k, v, layout_of(q_perm, k_perm), **options), q_perm, k_perm, route


def _with_its_plan(out: Tensor, inputs: Inputs) -> tuple[Tensor, ...]:
    """The search gives the same bits on every run."""
    q, k, v, grid, max_error = (inputs[name] for name in (*"qkv", "grid", "max_error"))
    if not can_be_sparse(grid, max_error):
        return out, *peers.every_block_routed(q, grid)
    video, scale_log2 = Video(inputs["video_start"], math.prod(grid)), q.shape[3] ** -0.5 * LOG2_E.value
    plan = find_plan(q, k, v, grid, None, video, scale_log2, max_error)
    is_left_out = plan.priorities[..., : video.blocks] < plan.thresholds[..., None, None]
    return out, plan.q_perm, plan.q_perm, budget.route_of(~is_left_out)


def _judge(inputs: Inputs, outputs: Mapping[str, Tensor]) -> dict[str, float]:
    q, route, video_len = inputs["q"], outputs["route"], math.prod(inputs["grid"])
    for name in ("q_perm", "k_perm"):
        check_permutation(name, outputs[name], q, video_len)
    if not ((route == -1) | (route == torch.arange(video_len // BLOCK, device=route.device))).all():
        raise Wrong("route has an entry that is neither its block nor −1")
    dtype = q.dtype if q.is_cuda else torch.float32
    dense = F.scaled_dot_product_attention(
        *(inputs[name].transpose(1, 2).to(dtype).contiguous() for name in "qkv")
    )
    squares, norms = (
        x.square().sum((2, 3)) for x in (outputs["out"].transpose(1, 2) - dense.float(), dense.float())
    )
    errors, rounding = (squares / norms).sqrt(), max(torch.finfo(q.dtype).eps, 2**-10)
    for factor, share in (2, 0), (1.25, 0.05):
        beyond = int((errors > math.hypot(factor * inputs["max_error"], rounding)).sum())
        if beyond > math.ceil(share * errors.numel()):
            worst = f"the worst has an error of {errors.max():.3g}"
            raise Wrong(f"{beyond} of {errors.numel()} heads exceed {factor} times the budget: {worst}")
    return {
        "density": float((route >= 0).float().mean()),
        "error": float((squares.sum() / norms.sum()).sqrt()),
        "worst head": float(errors.max()),
    }


_MUTANTS = {
    "no budget": with_changed_input(_reference, "max_error", lambda _: math.inf),
    "a budget for the squared error": with_changed_input(_reference, "max_error", math.sqrt),
}

BUDGET: Stage[Any] = Stage(
    inputs=_inputs,
    outputs=("out", "q_perm", "k_perm", "route"),
    choices=("q_perm", "k_perm", "route"),
    reference=_reference,
    invariants=_judge,
    providers={
        "kcli": Provider(
            video_attention,
            triton=True,
            finish=_with_its_plan,
            note=f"video_attention, with its search; {SCENE_NOTE}",
        ),
        "cudnn": peers.CUDNN,
    },
    part=part,
    mutants=_MUTANTS,
    bytes_moved=lambda case: 4 * case.tensor_bytes,
)
