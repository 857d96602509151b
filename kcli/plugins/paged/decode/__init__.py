"""The `decode` plugin."""

import torch

from kcli.api import Doubling, Plugin, Space
from kcli.kernels.paged.decode.config import DecodeConfig
from kcli.kernels.paged.scatter import ScatterConfig
from kcli.kernels.runtime.device import stream_k_sms
from kcli.plugins.common import WARPS, decoding_fields
from kcli.plugins.paged import fa3_paths, flashinfer_paths
from kcli.plugins.paged.decode import calls, case, inputs, mutants, peers, suites


def _space(device: torch.device) -> Space:
    return {
        DecodeConfig: {
            "block_m": (16, 32, 64),
            "block_n": (16, 32, 64, 128),
            "block_splits": (4, 8, 16, 32),
            "ctas": [stream_k_sms(device) * each for each in (1, 2, 3, 4, 6, 8)],
            "num_warps": (2, 4, 8),
            "num_stages": (2, 3, 4, 5, 6),
            "maxnreg": (128, 168, 255),
        },
        ScatterConfig: {"num_warps": WARPS},
    }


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
    space=_space,
)
