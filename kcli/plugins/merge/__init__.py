"""The `merge` plugin."""

from kcli import references
from kcli.api import Plugin, Provider, Space
from kcli.kernels import merge_attn_states
from kcli.kernels.merge.config import PairConfig
from kcli.plugins.common import WARPS
from kcli.plugins.merge import case, inputs, mutants, peers, suites
from kcli.references.merge import merge_pair

_SPACE: Space = {
    PairConfig: {"block_tokens": (1, 2, 4, 8, 16, 32), "block_heads": (1, 2, 4, 8), "num_warps": WARPS}
}

plugin = Plugin(
    summary="merging two attention states, in vLLM's call",
    case=case.Case,
    inputs=inputs.inputs,
    outputs=("output", "output_lse"),
    reference=merge_pair,
    providers={
        "kcli": Provider(merge_attn_states, triton=True),
        "eager": references.merge_attn_states,
        "torch.compile": Provider(references.merge_attn_states, compile=True),
        "vllm-triton": peers.VLLM_TRITON,
        "vllm-cuda": peers.VLLM_CUDA,
        "flashinfer": peers.FLASHINFER,
        "torch.add": peers.ADD,
    },
    mutants=mutants.MUTANTS,
    bytes_moved=case.bytes_moved,
    verify_cases=suites.VERIFY_CASES,
    full_cases=suites.FULL_CASES,
    bench_cases=suites.BENCH_CASES,
    cpu_bench_cases=suites.CPU_BENCH_CASES,
    length_axis="tokens",
    for_model=case.for_model,
    sweep=suites.SWEEP,
    cpu_sweep={"tokens": [64, 256, 1024], "heads": [16]},
    grids={"vllm": suites.VLLM_GRID},
    space=_SPACE,
)
