"""The `mta` plugin."""

from kcli import references
from kcli.api import Doubling, Plugin, Provider, Space
from kcli.kernels import multi_token_attention
from kcli.kernels.mta.partials import SumConfig
from kcli.kernels.mta.scores.config import ConvolveConfig, GemmConfig, RowStatsConfig, WeightGradConfig
from kcli.plugins.common import WARPS
from kcli.plugins.mta.scores import case, inputs, mutants, peers, suites

_SPACE: Space = {
    RowStatsConfig: {"block_rows": (2, 4, 8, 16), "block_cols": (64, 128, 256, 512), "num_warps": WARPS},
    GemmConfig: {"block_m": (16, 32), "block_k": (16, 32)},
    ConvolveConfig: {"num_warps": WARPS, "num_stages": (1, 2), "maxnreg": (128, 168, None)},
    WeightGradConfig: {"block_cols": (32, 64, 128), "splits": (1, 2, 4, 8), "ctas_per_sm": (4, 8, 12, 16)},
    SumConfig: {"block_partials": (256, 1024, 2048), "num_warps": (4, 8)},
}

plugin = Plugin(
    summary="multi-token attention on scores: causal softmax, convolution and mask",
    case=case.Case,
    inputs=inputs.inputs,
    gradients=("scores", "weight", "bias"),
    incoming=inputs.incoming,
    reference=references.multi_token_attention,
    providers={
        "kcli": Provider(multi_token_attention, triton=True),
        "eager": peers.EAGER,
        "torch.compile": peers.COMPILED,
        "liger": peers.LIGER,
    },
    part=inputs.part,
    mutants=mutants.MUTANTS,
    bytes_moved=case.bytes_moved,
    backward_bytes_moved=case.backward_bytes_moved,
    flops=case.flops,
    backward_flops=lambda shape: 2 * case.flops(shape),
    verify_cases=suites.VERIFY_CASES,
    full_cases=suites.FULL_CASES,
    bench_cases=suites.BENCH_CASES,
    cpu_bench_cases=suites.CPU_BENCH_CASES,
    length_axis="seq_len",
    batch_axis="batch",
    quadratic=True,
    for_model=case.for_model,
    sweep={"seq_len": Doubling(32)},
    cpu_sweep={"seq_len": Doubling(32, 256)},
    space=_SPACE,
)
