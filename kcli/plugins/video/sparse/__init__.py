"""The `sparse` plugin: the whole method against dense attention, and then attention on a given route."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

import torch
from torch import Tensor

from kcli import references
from kcli.api import (
    Inputs,
    Part,
    Plugin,
    Provider,
    Space,
    Stage,
    Unsupported,
    in_each_dtype,
    with_changed_input,
)
from kcli.kernels import reblock, route_blocks, sparse_attention
from kcli.kernels.video.sparse import config
from kcli.plugins.common import STAGES, WARPS
from kcli.plugins.video import batched, quality
from kcli.plugins.video.case import SCENE_NOTE, Video, draw
from kcli.plugins.video.checks import check_permutation, check_route
from kcli.plugins.video.reblock import SPACE as REBLOCK_SPACE
from kcli.plugins.video.recording import read_recording
from kcli.plugins.video.sparse import peers
from kcli.plugins.video.sparse.mutants import MUTANTS
from kcli.references.video.reblock import BLOCK, BlockLayout, layout_of
from kcli.references.video.sparse import route_length

_CHECKED_QUERIES = 256
_WHOLE_CHECK_LOGITS = {"cuda": 1 << 26, "cpu": 1 << 22}
_COVER_LOGITS = {"cuda": 1 << 29, "cpu": 1 << 24}  # of one head at a time


@dataclass(frozen=True)
class Case(Video):
    density: Annotated[float, "The share of the blocks that a query block attends to exactly."] = 0.1

    def __post_init__(self) -> None:
        if not 0 < self.density <= 1:
            raise ValueError(f"--density is {self.density:g}, but must be above 0 and at most 1")
        super().__post_init__()
        if self.qkv is not None and "v" not in read_recording(self.qkv).tensors:
            raise ValueError(f"--qkv {self.qkv!r} has no v")


def _inputs(case: Case, device: torch.device) -> Inputs:
    return draw(case, device, "qkv") | {"density": case.density}


def _routed_inputs(case: Case, device: torch.device) -> Inputs:
    given = draw(case, device, "qkv")
    v = given.pop("v")
    q, k, layout = given["q"], given["k"], batched.reblock(**given)
    route = references.route_blocks(q, k, layout, density=case.density)
    return {"q": q, "k": k, "v": v, "layout": layout, "route": route}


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
    route = references.route_blocks(q, k, layout, density=density) if route is None else route
    out = references.sparse_attention(q, k, v, layout, route=route, queries=queries)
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
    q, k, v, grid, route = inputs["q"], inputs["k"], inputs["v"], inputs["grid"], outputs["route"]
    for name in ("q_perm", "k_perm"):
        check_permutation(name, outputs[name], q, math.prod(grid))
    layout = layout_of(outputs["q_perm"], outputs["k_perm"])
    check_route(route, q, k, layout, inputs["density"])
    return {
        "recall": quality.recall(q, k, grid, layout, route),
        "error": quality.error_against_dense(outputs["out"], q, k, v, grid),
    }


def _is_large(q: Tensor) -> bool:
    return q.shape[1] ** 2 > _WHOLE_CHECK_LOGITS[q.device.type]


def _part(case: Case, given: Inputs) -> Part | None:
    q = given["q"]
    if not _is_large(q):
        return None
    count = min(_CHECKED_QUERIES, q.shape[1])
    queries = torch.linspace(0, q.shape[1] - 1, count, dtype=torch.float64, device=q.device).round().long()
    step = max(count, _COVER_LOGITS[q.device.type] // q.shape[1])

    def piece(label: str, queries: Tensor) -> Part:
        return Part(label, given | {"queries": queries}, {"out": (slice(None), queries)})

    def cover() -> Iterator[Part]:
        for some in torch.arange(q.shape[1], device=q.device).split(step):
            yield piece(f"queries {some[0]} to {some[-1]}", some)

    return replace(piece(f"{count} queries of every head", queries), cover=cover)


def _if_small(**inputs: Any) -> Inputs:
    if _is_large(inputs["q"]):
        raise Unsupported("it holds the logits of every query and key")
    return inputs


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
        "eager": Provider(references.sparse_attention, _if_small),
        "flex-route": peers.FLEX_ROUTE_ONLY,
    },
    part=_part,
    mutants=MUTANTS,
    bytes_moved=lambda case: 4 * case.tensor_bytes,
    flops=_flops,
)

_SPACE: Space = {
    config.SparseConfig: {"block_n": (16, 32, 64), "num_warps": (4, 8), "num_stages": STAGES},
    config.AffinityConfig: {"tile": (32, 64, 128), "num_warps": (4, 8)},
    **{kind: {"num_warps": WARPS} for kind in (config.MeansConfig, config.PackConfig)},
    **{kind: {"tile": (128, 256, 512)} for kind in (config.RouteConfig, config.BlockMaskConfig)},
    **REBLOCK_SPACE,
}

plugin = Plugin(
    summary="reblocking and block-sparse attention for video, with its recall and error",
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
        "eager": Provider(_reference, _if_small),
    },
    stages={"attention": _ATTENTION},
    part=_part,
    mutants={"half the density": with_changed_input(_reference, "density", lambda density: density / 2)},
    bytes_moved=lambda case: 4 * case.tensor_bytes,
    verify_cases=[
        *in_each_dtype(
            Case((3, 8, 8), 1, density=0.5, pattern="noise", layout_reuse="independent"),
            Case((2, 7, 10), 1, context=5, strides="transposed"),
        ),
        Case((1, 8, 8), 1, batch=2, dtype="fp16", pattern="noise"),
        Case((5, 14, 16), 1, 64, dtype="fp16", density=0.6),  # many tiles, and no option
        Case((5, 14, 16), 1, 64),  # enough summaries that a fault in them shows in bf16
        Case((8, 24, 40), 4),
    ],
    full_cases=[
        *in_each_dtype(
            Case((7, 11, 13), 3, 64, 77, 2, layout_reuse="independent", strides="sliced", density=0.3),
            Case((9, 30, 45), 4, context=226, layout_reuse="k_from_q", pattern="smooth"),
        ),
        Case((8, 24, 40), 4, pattern="noise", density=1.0),
        Case((21, 45, 80), 4, context=512, layout_reuse="independent"),
        Case(),
    ],
    cpu_bench_cases=[Case((4, 12, 20), 2, dtype="fp32")],
    sweep={"density": [0.05, 0.1, 0.2]},
    cpu_sweep={"grid": [(4, 12, 20)], "heads": [2], "dtype": ["fp32"], "density": [0.1, 0.2]},
    space=_SPACE,
)
