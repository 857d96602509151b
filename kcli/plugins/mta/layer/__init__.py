"""The `mta-attention` plugin."""

from kcli import references
from kcli.api import Doubling, Plugin, Provider, Space
from kcli.kernels import mta_attention
from kcli.kernels.mta.layer import config
from kcli.plugins.common import WARPS, attention_sizes
from kcli.plugins.mta.layer import case, inputs, mutants, peers, suites

_ROWS = {"block_cols": (32, 64, 128, 256), "num_warps": WARPS, "num_stages": (2, 3, 4)}
_PRODUCTS = {
    "block_rows": (32, 64, 128),
    "block_cols": (32, 64, 128),
    "num_warps": (4, 8),
    "num_stages": (2, 3, 4),
}
_SPACE: Space = {
    config.ConvConfig: {"ctas_per_sm": (8, 12, 16), "unroll": (1, 2, 3), "maxnreg": (128, 168, None)},
    config.ConvGradConfig: {"ctas_per_sm": (6, 7, 8, 12), "num_stages": (2, 3)},
    **dict.fromkeys((config.MixConfig, config.SoftmaxConfig, config.SoftmaxBackwardConfig), _ROWS),
    config.QKConfig: _PRODUCTS | {"span": (256, 512, 1024, 2048)},
    config.PVConfig: _PRODUCTS | {"ctas_per_sm": (1, 2, 4)},
    config.DKVConfig: _PRODUCTS | {"block_cols": (32, 64)},
}

plugin = Plugin(
    summary="the whole multi-token attention from q, k and v: convolutions and head mixes",
    case=case.Case,
    inputs=inputs.inputs,
    gradients=("q", "k", "v", *case.WEIGHTS),
    reference=references.mta_attention,
    providers={
        "kcli": Provider(mta_attention, triton=True),
        "eager": peers.pytorch(last_row=False, compile=False),
        "torch.compile": peers.pytorch(last_row=False, compile=True),
        "sdpa": peers.SDPA,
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
    quadratic=True,  # for the peers
    for_model=attention_sizes,
    sweep={"seq_len": Doubling(512, 4096)},
    cpu_sweep={"batch": [1], "seq_len": Doubling(32, 128)},
    grids={"long": {"batch": [1], "seq_len": [8192, 32768]}},
    space=_SPACE,
)
