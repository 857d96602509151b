"""The `mta-step` plugin."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from kcli import references
from kcli.api import Doubling, Inputs, Plugin, Provider, Space
from kcli.kernels import MTACache, mta_attention
from kcli.kernels.mta.layer import config
from kcli.kernels.mta.layer.operands import Weights
from kcli.plugins.common import WARPS, attention_sizes
from kcli.plugins.mta.layer import case as layer
from kcli.plugins.mta.layer import mutants, peers
from kcli.plugins.mta.step import case, suites


class _RewoundCache(MTACache):
    """Goes back to the prompts before each step, so that every call computes the same."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, doc_ids: Tensor | None, context: int) -> None:
        super().__init__(k.shape[2])
        self._held = self.tensors_for(q, k, context)
        q = F.pad(q, (0, 0, k.shape[2] - q.shape[2], 0))
        prompt_ids = None if doc_ids is None else doc_ids[:, :-1]
        self.fill(self._held, q[:, :, :-1], k[:, :, :-1], v[:, :, :-1], prompt_ids)
        self._queries, self._lengths = self._held.q.clone(), self.lengths.clone()

    def reserve(self, tokens: int) -> None:
        self._held.q.copy_(self._queries)
        self.lengths.copy_(self._lengths)


def _fill_cache(q: Tensor, k: Tensor, v: Tensor, doc_ids: Tensor | None = None, **weights: Any) -> Inputs:
    cache = _RewoundCache(q, k, v, doc_ids, Weights(**weights).context)
    return {"q": q[:, :, -1:], "k": k[:, :, -1:], "v": v[:, :, -1:], "cache": cache} | weights


def _last_row(attention: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda **inputs: attention(**inputs)[:, :, -1:]


def _ordinary_decoding(q: Tensor, k: Tensor, v: Tensor, **_: Any) -> Tensor:
    return F.scaled_dot_product_attention(q[:, :, -1:], k, v, enable_gqa=True)


_ROWS = {"block_cols": (64, 128, 256, 512), "num_warps": WARPS, "num_stages": (1, 2, 3)}
_PRODUCTS = {"block_cols": (32, 64, 128), "block_dim": (32, 64, 128), "num_stages": (2, 3, 4)}
_SPACE: Space = {
    config.LastRowsConfig: {
        "block_cols": (256, 512, 1024),
        "prefetch": (2, 3, 6),
        "num_warps": (1, 2, 4),
        "maxnreg": (128, None),
    },
    **dict.fromkeys((config.MixConfig, config.SoftmaxConfig), _ROWS),
    config.QKConfig: _PRODUCTS | {"span": (256, 512, 1024, 2048)},
    config.PVConfig: _PRODUCTS | {"ctas_per_sm": (2, 3, 4, 6)},
}

plugin = Plugin(
    summary="a step of generation with the whole multi-token attention, from its cache",
    case=case.Case,
    inputs=case.inputs,
    reference=_last_row(references.mta_attention),
    providers={
        "kcli": Provider(
            mta_attention, _fill_cache, triton=True, note="includes two small copies that rewind its cache"
        ),
        "eager": peers.pytorch(last_row=True, compile=False),
        "torch.compile": peers.pytorch(last_row=True, compile=True),
        "sdpa": Provider(_ordinary_decoding, floor=True, note="ordinary decoding: no convolution or mix"),
    },
    mutants={name: _last_row(mutant) for name, mutant in mutants.IN_A_STEP.items()},
    bytes_moved=lambda step: layer.bytes_moved(case.as_layer(step)),
    flops=lambda step: layer.flops(case.as_layer(step)),
    verify_cases=suites.VERIFY_CASES,
    full_cases=suites.FULL_CASES,
    bench_cases=suites.BENCH_CASES,
    cpu_bench_cases=suites.CPU_BENCH_CASES,
    length_axis="seq_len",
    batch_axis="batch",
    for_model=attention_sizes,
    sweep={"seq_len": Doubling(4096, 32768)},
    cpu_sweep={"seq_len": Doubling(32, 128)},
    space=_SPACE,
)
