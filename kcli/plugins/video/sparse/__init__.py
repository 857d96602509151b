"""The `sparse` plugin: a fixed density against dense attention, attention on a given route, and a budget."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kcli import references
from kcli.api import Inputs, Plugin, Provider, Space, Stage, with_changed_input
from kcli.kernels import reblock, route_blocks, sparse_attention
from kcli.kernels.video.budget import config as budget_config
from kcli.kernels.video.sparse import config
from kcli.plugins.common import STAGES, WARPS
from kcli.plugins.video import batched, quality
from kcli.plugins.video.case import SCENE_NOTE, draw, video_first
from kcli.plugins.video.checks import check_permutation, check_route
from kcli.plugins.video.reblock import SPACE as REBLOCK_SPACE
from kcli.plugins.video.sparse import peers, suites
from kcli.plugins.video.sparse.budget import BUDGET
from kcli.plugins.video.sparse.case import Case, if_small, part
from kcli.plugins.video.sparse.mutants import MUTANTS
from kcli.references.video.reblock import BLOCK, BlockLayout, layout_of
from kcli.references.video.sparse import route_length


def _inputs(case: Case, device: torch.device) -> Inputs:
    return draw(case, device, "qkv") | {"density": case.density}


def _routed_inputs(case: Case, device: torch.device) -> Inputs:
    given = draw(case, device, "qkv")
    v = given.pop("v")
    q, k, start, layout = given["q"], given["k"], given["video_start"], batched.reblock(**given)
    route = references.route_blocks(q, k, layout, density=case.density, video_start=start)
    return {"q": q, "k": k, "v": v, "layout": layout, "route": route, "video_start": start}


def _reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    density: float,
    q_perm: Tensor | None = None,
    k_perm: Tensor | None = None,
    route: Tensor | None = None,
    queries: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, ...]:
    layout = (
        batched.reblock(q, k, **options) if q_perm is None or k_perm is None else layout_of(q_perm, k_perm)
    )
    start = options["video_start"]
    if route is None:
        route = references.route_blocks(q, k, layout, density=density, video_start=start)
    out = references.sparse_attention(q, k, v, layout, route=route, video_start=start, queries=queries)
    return out, layout.q_perm, layout.k_perm, route


def _reblock_and_attend(
    q: Tensor, k: Tensor, v: Tensor, density: float, **options: Any
) -> tuple[Tensor, BlockLayout]:
    layout: Any = reblock(q, k, **options)
    return sparse_attention(q, k, v, layout, density=density), layout


def _with_its_route(result: tuple[Tensor, Any], inputs: Inputs) -> tuple[Tensor, ...]:
    out, layout = result
    route = route_blocks(inputs["q"], inputs["k"], layout, density=inputs["density"])
    return out, layout.q_perm, layout.k_perm, route


def _judge(inputs: Inputs, outputs: Mapping[str, Tensor]) -> dict[str, float]:
    grid, route = inputs["grid"], outputs["route"]
    q, k, v, out = (video_first(x, inputs["video_start"]) for x in (*map(inputs.get, "qkv"), outputs["out"]))
    for name in ("q_perm", "k_perm"):
        check_permutation(name, outputs[name], q, math.prod(grid))
    layout = layout_of(outputs["q_perm"], outputs["k_perm"])
    check_route(route, q, k, layout, inputs["density"])
    return {
        "recall": quality.recall(q, k, grid, layout, route),
        "error": quality.error_against_dense(out, q, k, v, grid),
    }


def _flops(case: Case) -> int:
    batch, tokens, heads, head_dim = case.shape
    blocks = case.video_len // BLOCK
    routed, exact = route_length(blocks, case.density), tokens - blocks * BLOCK
    pairs = blocks * BLOCK * (routed * BLOCK + blocks - routed + exact) + exact * tokens
    return 4 * batch * heads * head_dim * pairs


_ATTENTION = Stage(
    inputs=_routed_inputs,
    reference=references.sparse_attention,
    providers={
        "kcli": Provider(sparse_attention, triton=True, note="with its reordering and summaries"),
        "flex": peers.FLEX,
        "eager": Provider(references.sparse_attention, if_small),
        "flex-route": peers.FLEX_ROUTE_ONLY,
    },
    part=part,
    mutants=MUTANTS,
    bytes_moved=lambda case: 4 * case.tensor_bytes,
    flops=_flops,
)

_SPACE: Space = {
    config.SparseConfig: {
        "block_n": (16, 32, 64),
        "num_warps": (4, 8),
        "num_stages": STAGES,
        "gluon": (0, 1),
        "k_stages": (2, 3),
    },
    budget_config.PriorityConfig: {"tile": (32, 64, 128), "num_warps": (4, 8), "num_stages": (1, 2, 3)},
    budget_config.ProbeConfig: {"num_stages": (1, 2, 3), "ctas_per_sm": (4, 6, 9, 12)},
    budget_config.ProbeSummariesConfig: {"num_stages": (1, 2, 3)},
    budget_config.ErrorsConfig: {"num_warps": (2, 4, 8)},
    config.AffinityConfig: {"tile": (32, 64, 128), "num_warps": (4, 8)},
    **{kind: {"num_warps": WARPS} for kind in (config.MeansConfig, config.PackConfig)},
    **{kind: {"tile": (128, 256, 512)} for kind in (config.RouteConfig, config.BlockMaskConfig)},
    **REBLOCK_SPACE,
}

plugin = Plugin(
    summary="block-sparse attention for video, at a given density and within an error budget",
    case=Case,
    inputs=_inputs,
    outputs=("out", "q_perm", "k_perm", "route"),
    choices=("q_perm", "k_perm", "route"),
    reference=_reference,
    invariants=_judge,
    providers={
        "kcli": Provider(
            _reblock_and_attend,
            triton=True,
            finish=_with_its_route,
            note=f"reblock and sparse_attention, which approximate dense attention; {SCENE_NOTE}",
        ),
        "cudnn": peers.CUDNN,
        "eager": Provider(_reference, if_small),
    },
    stages={"attention": _ATTENTION, "budget": BUDGET},
    part=part,
    mutants={"half the density": with_changed_input(_reference, "density", lambda density: density / 2)},
    bytes_moved=lambda case: 4 * case.tensor_bytes,
    verify_cases=suites.VERIFY_CASES,
    full_cases=suites.FULL_CASES,
    bench_cases=suites.BENCH_CASES,
    cpu_bench_cases=suites.CPU_BENCH_CASES,
    sweep={"density": [0.05, 0.1, 0.2]},
    cpu_sweep={"grid": [(4, 12, 20)], "heads": [2], "dtype": ["fp32"], "density": [0.1, 0.2]},
    space=_SPACE,
)
