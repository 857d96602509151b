"""The `decode` plugin."""

from kcli import kernels, references
from kcli.api import Plugin, Provider
from kcli.plugins.decode import case, inputs, mutants, peers

plugin = Plugin(
    summary="paged flash decoding, one new token a sequence",
    case=case.Case,
    inputs=inputs.inputs,
    outputs=("out", "lse"),
    reference=references.paged_decode,
    providers={
        "kcli": Provider(kernels.paged_decode, triton=True),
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
)
