"""Batch-invariant decoding. It runs `paged_attention`'s kernel, so both give a row the same bits."""

from typing import Any

import torch

from kcli.kernels.paged.cache import token_count
from kcli.kernels.paged.decode.checks import Options, Tensors
from kcli.kernels.paged.prefill import checks as prefill
from kcli.kernels.paged.prefill.launch import run


def decode_as_prefill(tensors: Tensors, options: Options) -> None:
    """Of a call that has been checked."""
    q, out, tokens = tensors.q, tensors.out, token_count(tensors.q)
    if tokens == 0:
        return
    target = out if out.ndim == 3 or out.is_contiguous() else out.new_empty(out.shape)
    packed: dict[str, Any] = {
        "q": q.flatten(0, -3),
        "out": target.flatten(0, -3),
        "cu_seqlens_q": torch.arange(0, len(q) * tokens + 1, tokens, dtype=torch.int32, device=q.device),
        "first_keys": None,
    }
    shared = {name: getattr(options, name) for name in options._fields if name in prefill.Options._fields}
    run(prefill.Tensors(**tensors._asdict() | packed), prefill.Options(causal=True, **shared))
    if target is not out:
        out.copy_(target)
