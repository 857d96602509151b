"""The `mla` plugin."""

from typing import Any

import torch

from kcli import references
from kcli.api import Doubling, Inputs, Plugin, Provider, Space
from kcli.kernels import mla_decode
from kcli.kernels.paged.mla.config import HopperMlaConfig, MlaCombineConfig, MlaConfig
from kcli.kernels.runtime.device import sm_count, stream_k_sms
from kcli.plugins.common import without_gluon
from kcli.plugins.paged.mla import case, inputs, mutants, peers, suites
from kcli.plugins.paged.peers import eager


def _prepare_reference(**given: Any) -> Inputs:
    return {"function": references.mla_decode, **given}


def _space(device: torch.device) -> Space:
    return {
        MlaConfig: {
            "sms": (stream_k_sms(device), sm_count(device)),
            "block_m": (16, 32, 64),
            "block_n": (16, 32, 64),
            "ctas_per_sm": (1, 2, 3),
            "num_warps": (4, 8),
            "num_stages": (1, 2, 3, 4),
        },
        HopperMlaConfig: {"tiles_in_flight": (1, 2, 3), "delays_values": (0, 1)},
        MlaCombineConfig: {"loads": (1024, 2048, 4096, 8192), "num_warps": (4, 8, 16)},
    }


_KERNELS = Provider(mla_decode, triton=True)

plugin = Plugin(
    summary="paged decoding for multi-head latent attention",
    case=case.Case,
    inputs=inputs.inputs,
    outputs=("out", "lse"),
    reference=references.mla_decode,
    quantised=("kv_cache",),
    providers={
        "kcli": _KERNELS,
        "kcli-triton": without_gluon(_KERNELS, MlaConfig),
        "eager": eager(_prepare_reference),
        "flashmla": peers.FLASHMLA,
        "flashinfer": peers.FLASHINFER,
        "fa3": peers.FA3,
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
    sweep={"kv_len": Doubling(256, 8192)},
    cpu_sweep={"batch": [4], "kv_len": Doubling(256, 1024)},
    space=_space,
)
