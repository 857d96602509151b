"""The `reblock` plugin."""

from collections.abc import Mapping

from torch import Tensor

from kcli import references
from kcli.api import Inputs, Plugin, Provider, Space
from kcli.kernels import reblock
from kcli.kernels.video.reblock import config
from kcli.plugins.common import WARPS
from kcli.plugins.video import batched, quality
from kcli.plugins.video.case import SCENE_NOTE, Video
from kcli.plugins.video.checks import check_layout
from kcli.plugins.video.reblock import suites
from kcli.plugins.video.reblock.mutants import MUTANTS
from kcli.plugins.video.reblock.stages import COPY, PERMUTATIONS, STAGES, build_bytes, draw_queries_and_keys
from kcli.references.video.reblock import layout_of


def _judge(inputs: Inputs, outputs: Mapping[str, Tensor]) -> dict[str, float]:
    check_layout(inputs, outputs)
    video = inputs["q"], inputs["k"], inputs["grid"]
    return {
        "recall": quality.recall(*video, layout_of(outputs["q_perm"], outputs["k_perm"]))
    } | quality.recall_of_fixed_orders(*video)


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
    mutants=MUTANTS,
    bytes_moved=build_bytes,
    verify_cases=suites.VERIFY_CASES,
    full_cases=suites.FULL_CASES,
    bench_cases=suites.BENCH_CASES,
    cpu_bench_cases=suites.CPU_BENCH_CASES,
    sweep={"layout_reuse": ["independent", "q_from_k"]},
    cpu_sweep={"grid": [(4, 12, 20)], "heads": [2], "dtype": ["fp32"]},
    space=SPACE,
)
