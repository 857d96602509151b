"""What the paged kernels' peers share. Planning and copying happen in `prepare`, which is not timed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kcli.api import Inputs, Provider, Unsupported

UNPAGED = "on an unpaged copy, whose making is not timed"

_NOT_COMPARED = {
    "window_left": "a window",
    "softcap": "a soft cap",
    "alibi_slopes": "ALiBi",
    "sinks": "sinks",
    "k": "writing to the cache",
    "k_scale": "an fp8 cache",
}
_COMMON = ("q", "k_cache", "v_cache", "seq_lens", "block_tables", "prefix_len", "cu_seqlens_q", "causal")


def call(function: Callable[..., Any], **arguments: Any) -> Any:
    """Runs whatever a provider's `prepare` chose."""
    return function(**arguments)


def _refuse_buffer(inputs: Inputs) -> None:
    if inputs.get("out") is not None:
        raise Unsupported("it takes no output buffer")


def eager(prepare: Callable[..., Inputs]) -> Provider:
    """A reference as a peer."""

    def without_buffer(**inputs: Any) -> Inputs:
        _refuse_buffer(inputs)
        return prepare(**inputs)

    return Provider(call, without_buffer)


def _has_bad_page(k_cache: Tensor, seq_lens: Tensor, block_tables: Tensor, **_: Any) -> bool:
    in_length = (
        torch.arange(block_tables.shape[1], device=seq_lens.device) * k_cache.shape[2] < seq_lens[:, None]
    )
    return bool((in_length & ((block_tables < 0) | (block_tables >= len(k_cache)))).any())


def for_peer(prepare: Callable[..., Inputs], *options: str) -> Callable[..., Inputs]:
    """It gets a case's tensors, the scale, and those `options` that the case uses.

    Peers do not promise to ignore NaN in a page's unused slots, so those are zeroed for them.
    """

    def wrapped(return_lse: bool, scale: float | None, **inputs: Any) -> Inputs:
        _refuse_buffer(inputs)
        if return_lse:
            raise Unsupported("its log-sum-exp is not compared")
        for name, feature in _NOT_COMPARED.items():
            if inputs.get(name) is not None and name not in options:
                raise Unsupported(f"it is not compared with {feature}")
        if _has_bad_page(**inputs):
            raise Unsupported("it is not compared with page ids outside the cache")
        inputs = {name: inputs[name] for name in (*_COMMON, *options) if inputs.get(name) is not None}
        if (inputs["seq_lens"] % inputs["k_cache"].shape[2]).any() or "window_left" in inputs:
            for name in ("k_cache", "v_cache"):
                inputs[name] = inputs[name].to(inputs["q"].dtype).nan_to_num().to(inputs[name].dtype)
        return prepare(**inputs, scale=inputs["q"].shape[-1] ** -0.5 if scale is None else scale)

    return wrapped


def require_one_token(q: Tensor) -> None:
    if q.ndim == 4:
        raise Unsupported("it is not compared with several new tokens")


def require_same_head_dim(k_cache: Tensor, v_cache: Tensor) -> None:
    if k_cache.shape != v_cache.shape:
        raise Unsupported("K's and V's head sizes differ")


def require_head_dim_up_to(most: int, q: Tensor) -> None:
    if q.shape[-1] > most:
        raise Unsupported(f"the head size is {q.shape[-1]}, and it takes up to {most}")


def require_hopper(q: Tensor) -> None:
    if torch.cuda.get_device_capability(q.device)[0] != 9:
        raise Unsupported("it needs a Hopper GPU")


def new_tokens(q: Tensor, seq_lens: Tensor) -> int:
    if q.ndim == 4 and seq_lens.min() < q.shape[1]:
        raise Unsupported("a sequence is shorter than its new tokens")
    return q.shape[1] if q.ndim == 4 else 1


def require_two_levels(seq_lens: Tensor, prefix_len: int) -> None:
    if prefix_len == 0 or (seq_lens == prefix_len).any():
        raise Unsupported("the prefix or a suffix is empty")


def planned(prepare: Callable[..., Inputs], library: str, *options: str) -> Provider:
    """A GPU library's path, whose `prepare` chooses a function that returns the tokens' outputs."""
    return Provider(
        call,
        for_peer(prepare, *options),
        note="planning is not timed",
        requires=library,
        gpu_only=True,
        finish=lambda out, inputs: out.view(*inputs["q"].shape[:-1], -1),
    )
