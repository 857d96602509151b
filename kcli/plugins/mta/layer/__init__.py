"""The `mta-attention` plugin."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from kcli import references
from kcli.api import Doubling, Inputs, Plugin, Provider, Space, Unsupported
from kcli.kernels import mta_attention
from kcli.kernels.mta.layer import config
from kcli.plugins.common import WARPS, attention_sizes
from kcli.plugins.mta.layer import case, inputs, mutants
from kcli.references.mta.layer import attend, documents_of, logits_of

_ROUNDED = "keeps its scores in the case's dtype, not in fp32"


def _pytorch(
    q: Tensor, k: Tensor, v: Tensor, pre_conv: Tensor | None, pre_mix: Tensor | None, **later: Tensor | None
) -> Tensor:
    """As one would write it for speed. Where the scores are large, it is wrong in 16 bits."""
    return attend(logits_of(q, k, pre_conv, pre_mix), v, **later)


def _pytorch_with_fp32_scores(q: Tensor, k: Tensor, v: Tensor, **rest: Any) -> Tensor:
    return _pytorch(q.float(), k.float(), v, **rest)


def _ordinary_attention(q: Tensor, k: Tensor, v: Tensor, **_: Any) -> Tensor:
    # With a short q, `is_causal` would hide all but the first keys.
    return F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] == k.shape[2], enable_gqa=True)


def _count_documents(doc_ids: Tensor | None = None, **inputs: Any) -> Inputs:
    if doc_ids is None:
        return inputs
    lengths = {end - start for _, start, end in documents_of(doc_ids)}
    if len(lengths) != 1 or (doc_ids < 0).any() or inputs["q"].shape[2] < doc_ids.shape[1]:
        raise Unsupported("it takes documents as a batch: all of one length, with every query and no padding")
    return inputs | {"documents": doc_ids.shape[1] // lengths.pop()}


def _provider(attention: Callable[..., Tensor], **options: Any) -> Provider:
    """Equal documents become a batch, which skips all between them."""

    def run(q: Tensor, k: Tensor, v: Tensor, documents: int = 1, **weights: Any) -> Tensor:
        if documents == 1:
            return attention(q, k, v, **weights)
        q, k, v = (x.unflatten(2, (documents, -1)).transpose(1, 2).flatten(0, 1) for x in (q, k, v))
        out = torch.unflatten(attention(q, k, v, **weights), 0, (-1, documents))
        return out.transpose(1, 2).flatten(2, 3)

    return Provider(run, _count_documents, **options)


def _peer(*, compile: bool) -> dict[str, Provider]:
    """Where rounded scores fail the check, the other path still gives a time to race."""
    return {
        "rounded-scores": _provider(_pytorch, note=_ROUNDED, compile=compile),
        "fp32-scores": _provider(_pytorch_with_fp32_scores, compile=compile),
    }


_ROWS = {"block_cols": (32, 64, 128, 256), "num_warps": WARPS, "num_stages": (2, 3, 4)}
_PRODUCTS = {
    "block_rows": (32, 64, 128),
    "block_cols": (32, 64, 128),
    "num_warps": (4, 8),
    "num_stages": (2, 3, 4),
}
_SPACE: Space = {
    config.ConvConfig: {"ctas_per_sm": (6, 8, 11, 16), "unroll": (1, 2, 3), "maxnreg": (168, None)},
    config.ConvGradConfig: {"ctas_per_sm": (6, 8, 12), "num_stages": (2, 3)},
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
        "eager": _peer(compile=False),
        "torch.compile": _peer(compile=True),
        "sdpa": _provider(_ordinary_attention, floor=True, note="ordinary attention: no convolution or mix"),
    },
    part=inputs.part,
    mutants=mutants.MUTANTS,
    bytes_moved=case.bytes_moved,
    backward_bytes_moved=case.backward_bytes_moved,
    flops=case.flops,
    backward_flops=lambda shape: 2 * case.flops(shape),
    verify_cases=case.VERIFY_CASES,
    full_cases=case.FULL_CASES,
    bench_cases=case.BENCH_CASES,
    cpu_bench_cases=case.CPU_BENCH_CASES,
    length_axis="seq_len",
    batch_axis="batch",
    quadratic=True,  # for the peers
    for_model=attention_sizes,
    sweep={"seq_len": Doubling(512, 4096)},
    cpu_sweep={"batch": [1], "seq_len": Doubling(32, 128)},
    space=_SPACE,
)
