"""The `decode` plugin."""

from kcli import references
from kcli.api import Doubling, Plugin, Provider
from kcli.kernels import paged_decode
from kcli.plugins.decode import case, inputs, mutants, peers

plugin = Plugin(
    summary="paged flash decoding, one new token a sequence",
    case=case.Case,
    inputs=inputs.inputs,
    outputs=("out", "lse"),
    reference=references.paged_decode,
    providers={
        "kcli": Provider(paged_decode, triton=True),
        "eager": peers.EAGER,
        "sdpa-unpaged": peers.SDPA,
        "flashinfer": peers.FLASHINFER,
        "colossalai": peers.COLOSSALAI,
    },
    part=inputs.part,
    mutants=mutants.MUTANTS,
    bytes_moved=case.bytes_moved,
    flops=case.flops,
    verify_cases=case.VERIFY_CASES,
    full_cases=case.FULL_CASES,
    bench_cases=case.BENCH_CASES,
    cpu_bench_cases=case.CPU_BENCH_CASES,
    length_axis="kv_len",
    batch_axis="batch",
    for_model=case.for_model,
    sweep={"kv_len": Doubling(256, 8192)},
    cpu_sweep={"batch": [4], "kv_len": Doubling(256, 2048)},
)
