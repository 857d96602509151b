"""The `decode` plugin."""

from kcli.api import Doubling, Plugin
from kcli.plugins.common import decoding_fields
from kcli.plugins.paged.decode import calls, case, fa3_paths, flashinfer_paths, inputs, mutants, peers, suites

plugin = Plugin(
    summary="paged flash decoding, and appending to its cache",
    case=case.Case,
    inputs=inputs.inputs,
    outputs=("out", "lse"),
    reference=calls.reference,
    quantised=("k_cache", "v_cache"),
    providers={
        "kcli": calls.KERNELS,
        "eager": peers.EAGER,
        "sdpa-unpaged": peers.SDPA,
        "flashinfer": flashinfer_paths.DECODERS,
        "fa3": fa3_paths.DECODERS,
        "colossalai": peers.COLOSSALAI,
    },
    part=inputs.part,
    mutants=mutants.MUTANTS,
    bytes_moved=case.bytes_moved,
    flops=case.flops,
    verify_cases=suites.VERIFY_CASES,
    full_cases=suites.FULL_CASES,
    bench_cases=suites.BENCH_CASES,
    cpu_bench_cases=suites.CPU_BENCH_CASES,
    length_axis="kv_len",
    batch_axis="batch",
    for_model=decoding_fields,
    sweep={"kv_len": Doubling(256, 8192)},
    cpu_sweep={"batch": [4], "kv_len": Doubling(256, 2048)},
)
