"""The `reblock` plugin."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from kcli import references
from kcli.api import Inputs, Plugin, Provider, Space, in_each_dtype, with_changed_input
from kcli.kernels import reblock
from kcli.kernels.video.reblock import config
from kcli.plugins.common import WARPS
from kcli.plugins.video import batched, quality
from kcli.plugins.video.case import SCENE_NOTE, Video
from kcli.plugins.video.checks import check_layout
from kcli.plugins.video.reblock.stages import COPY, PERMUTATIONS, STAGES, build_bytes, draw_queries_and_keys
from kcli.references.video.reblock import BLOCK, BlockLayout, layout_of

_SMALL_GRID = (8, 24, 40)


def _judge(inputs: Inputs, outputs: Mapping[str, Tensor]) -> dict[str, float]:
    check_layout(inputs, outputs)
    video = inputs["q"], inputs["k"], inputs["grid"]
    return {
        "recall": quality.recall(*video, layout_of(outputs["q_perm"], outputs["k_perm"]))
    } | quality.recall_of_fixed_orders(*video)


def _unsorted_blocks(**inputs: Any) -> BlockLayout:
    layout = references.reblock(**inputs)
    for perm in (layout.q_perm, layout.k_perm):
        perm[..., :BLOCK] = perm[..., :BLOCK].flip(-1)
    return layout_of(layout.q_perm, layout.k_perm)


def _exchanged_tokens(**inputs: Any) -> BlockLayout:
    layout = references.reblock(**inputs)
    for perm in (layout.q_perm, layout.k_perm):
        perm[..., [0, -1]] = perm[..., [-1, 0]]
        for block in perm.split(BLOCK, -1):
            block.copy_(block.sort().values)
    return layout_of(layout.q_perm, layout.k_perm)


def _own_metric(q: Tensor, k: Tensor, **options: Any) -> BlockLayout:
    return layout_of(references.reblock(q, q, **options).q_perm, references.reblock(k, k, **options).k_perm)


_MUTANTS: dict[str, Callable[..., Any]] = {
    "raster order": with_changed_input(references.reblock, "k", lambda k: k * 0),
    "no metric": with_changed_input(references.reblock, "m2_side", lambda side: "none"),
    "its own side's metric": _own_metric,
    "other moment": with_changed_input(
        references.reblock, "moment", lambda moment: "raw" if moment == "unit" else "unit"
    ),
    "sample in raster order": with_changed_input(references.reblock, "grid", lambda g: (math.prod(g), 1, 1)),
    "one order for both sides": with_changed_input(references.reblock, "layout_reuse", lambda _: "q_from_k"),
    "unsorted block": _unsorted_blocks,
    "first and last token exchanged": _exchanged_tokens,
}

SPACE: Space = {
    config.MomentConfig: {"tile": (16, 32, 64, 128), "num_warps": (4, 8)},
    config.NormsConfig: {"tile": (16, 32, 64, 128), "num_warps": (4, 8), "num_stages": (1, 2, 3)},
    config.DirectionsConfig: {"block_dim": (16, 32, 64), "num_warps": (2, 4, 8)},
    config.ScoreConfig: {"num_warps": WARPS},
    config.CutConfig: {"tile": (128, 1024, 4096), "num_warps": (1, 4, 16)},
    config.PermuteConfig: {"tile": (256, 1024, 4096)},
}

plugin = Plugin(
    summary="reordering a video's tokens into blocks of 64 that attend alike",
    case=Video,
    inputs=draw_queries_and_keys,
    outputs=PERMUTATIONS,
    reference=references.reblock,
    invariants=_judge,
    providers={
        "kcli": Provider(reblock, triton=True, note=f"recall is at density 0.1; {SCENE_NOTE}"),
        "eager": Provider(batched.reblock, note="batched over heads and nodes, in fp32"),
        "copy": COPY,
    },
    stages=STAGES,
    mutants=_MUTANTS,
    bytes_moved=build_bytes,
    verify_cases=[
        *in_each_dtype(
            Video((2, 8, 8), 1, pattern="noise"),
            Video((3, 9, 10), 1, context=5, layout_reuse="k_from_q", moment="unit", strides="transposed"),
        ),
        Video((1, 5, 13), 2, batch=2, dtype="fp16", layout_reuse="q_from_k", m2_side="none"),
        Video((5, 14, 16), 1, 64, dtype="fp16", layout_reuse="q_from_k"),  # many tiles
        Video(_SMALL_GRID, 4),
    ],
    full_cases=[
        *in_each_dtype(
            Video((7, 11, 13), 3, 64, 77, 2, m2_side="key", strides="sliced"),
            Video((9, 30, 45), 4, 88, m2_side="query", pattern="smooth"),
        ),
        Video(_SMALL_GRID, 4, pattern="noise", moment="unit"),
        Video((21, 45, 80), 4, context=512, layout_reuse="q_from_k"),
        Video(),
    ],
    bench_cases=[Video(), Video(layout_reuse="q_from_k"), Video(_SMALL_GRID, 8, pattern="smooth", beta=1.0)],
    cpu_bench_cases=[Video((4, 12, 20), 2, dtype="fp32")],
    space=SPACE,
)
