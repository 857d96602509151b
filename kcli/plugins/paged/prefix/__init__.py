"""The `shared-prefix` plugin: decoding, where the batch's tables begin with the same pages."""

from kcli import references
from kcli.api import Plugin, Provider, Space
from kcli.kernels import paged_decode, shared_prefix_decode
from kcli.kernels.paged.prefix.config import PrefixConfig, SuffixConfig
from kcli.plugins.common import decoding_fields
from kcli.plugins.paged.decode.inputs import part
from kcli.plugins.paged.prefix import case, inputs, mutants, peers, suites

_FIELDS = {"block_n": (32, 64, 128), "ctas_per_sm": (1, 2, 4), "num_stages": (2, 3, 4, 5)}
_SPACE: Space = {
    PrefixConfig: {**_FIELDS, "block_m": (32, 64, 128), "num_warps": (4, 8), "maxnreg": (152, 255)},
    SuffixConfig: {**_FIELDS, "num_warps": (2, 4, 8), "maxnreg": (104, 128, 255)},
}

plugin = Plugin(
    summary="paged decoding that reads a shared prefix once for the whole batch",
    case=case.Case,
    inputs=inputs.inputs,
    outputs=("out", "lse"),
    reference=references.shared_prefix_decode,
    providers={
        "kcli": Provider(shared_prefix_decode, triton=True),
        "paged-decode": peers.unaware(
            Provider(paged_decode, note="kcli's own, unshared", triton=True, variant=True)
        ),
        "eager": references.shared_prefix_decode,
        "flashinfer": peers.FLASHINFER,
        "fa3": peers.FA3,
    },
    part=lambda shared, given: part(shared.unshared, given),
    mutants=mutants.MUTANTS,
    bytes_moved=case.bytes_moved,
    flops=case.flops,
    verify_cases=suites.VERIFY_CASES,
    full_cases=suites.FULL_CASES,
    bench_cases=suites.BENCH_CASES,
    cpu_bench_cases=suites.CPU_BENCH_CASES,
    length_axis="prefix_len",
    batch_axis="batch",
    for_model=decoding_fields,
    sweep={"prefix_len": [64, 512, 2048, 8192, 32768]},
    cpu_sweep={"batch": [4], "prefix_len": [64, 256, 1024], "suffix_len": [32]},
    space=_SPACE,
)
