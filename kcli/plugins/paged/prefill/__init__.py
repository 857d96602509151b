"""The `prefill` plugin."""

from kcli.api import Doubling, Plugin, Space
from kcli.kernels.paged.prefill.config import HopperPrefillConfig, PrefillConfig
from kcli.plugins.common import STAGES
from kcli.plugins.paged.prefill import calls, case, inputs, mutants, peers, suites

_SPACE: Space = {
    PrefillConfig: {
        "block_m": (32, 64, 128),
        "block_n": (32, 64, 128),
        "ctas_per_sm": (1, 2, 3),
        "num_warps": (4, 8),
        "num_stages": STAGES,
    },
    HopperPrefillConfig: {
        "block_n": (64, 128),
        "q_stages": (1, 2),
        "k_stages": (2, 3, 4),
        "v_stages": (2, 3, 4),
        "fp8_stages": (1, 2, 3),
    },
}

plugin = Plugin(
    summary="paged attention for any mix of prompts and decoded tokens, and writing to its cache",
    case=case.Case,
    inputs=inputs.inputs,
    outputs=("out", "lse"),
    reference=calls.reference,
    quantised=("k_cache", "v_cache"),
    providers={
        "kcli": calls.KERNELS,
        "kcli-triton": calls.PLAIN_TRITON,
        "kcli-invariant": calls.BATCH_INVARIANT,
        "eager": peers.EAGER,
        "fa3": peers.FA3,
        "flashinfer": peers.FLASHINFER,
        "vllm-triton": peers.VLLM_TRITON,
        "cudnn-unpaged": peers.CUDNN,
    },
    mutants=mutants.MUTANTS,
    bytes_moved=case.bytes_moved,
    flops=case.flops,
    verify_cases=suites.VERIFY_CASES,
    full_cases=suites.FULL_CASES,
    bench_cases=suites.BENCH_CASES,
    cpu_bench_cases=suites.CPU_BENCH_CASES,
    length_axis="kv_len",
    batch_axis="batch",
    for_model=case.for_model,
    sweep={"kv_len": Doubling(512, 8192)},
    cpu_sweep={"batch": [1], "heads": [8], "kv_heads": [2], "kv_len": Doubling(128, 512)},
    space=_SPACE,
)
