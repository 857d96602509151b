"""The calls that a case stands for: `append_kv` if it has new keys, and then one of the two decoders."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from kcli import references
from kcli.api import Inputs, Provider
from kcli.kernels import append_kv, flash_decoding_attention, paged_decode
from kcli.kernels.paged.cache import CHUNK_BYTES

_APPENDED_WITH = ("k_cache", "v_cache", "seq_lens", "block_tables", "k_scale", "v_scale")


def call(function: Callable[..., Any], **arguments: Any) -> Any:
    """Runs whatever a provider's `prepare` chose."""
    return function(**arguments)


def with_own_caches(inputs: Inputs) -> Inputs:
    """A provider must leave its inputs as they are."""
    return inputs | {name: copy.deepcopy(inputs[name]) for name in ("k_cache", "v_cache")}


def _append_and_decode(
    append: Callable[..., None], decode: Callable[..., Any], k: Tensor, v: Tensor, **inputs: Any
) -> Any:
    append(k, v, **{name: inputs[name] for name in _APPENDED_WITH})
    return decode(**inputs)


def _colossalai_call(
    chunked: bool,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    scale: float | None,
    alibi_slopes: Tensor | None,
    out: Tensor | None = None,
    **unused: Any,
) -> Callable[[], Tensor]:
    _, kv_heads, page_size, _ = k_cache.shape
    if chunked:
        k_cache = k_cache.unflatten(3, (-1, CHUNK_BYTES // k_cache.itemsize)).transpose(2, 3).contiguous()
    decode = functools.partial(
        flash_decoding_attention,
        q.flatten(0, -3),
        k_cache,
        v_cache,
        seq_lens,
        block_tables,
        page_size,
        output=None if out is None else out.view(-1, *q.shape[-2:]),
        alibi_slopes=alibi_slopes,
        sm_scale=scale,
        kv_group_num=q.shape[-2] // kv_heads,
        q_len=q.shape[1] if q.ndim == 4 else 1,
        use_new_kcache_layout=chunked,
    )
    return lambda: decode().view(q.shape)


def _prepare(append: Callable[..., None], decode: Callable[..., Any], inputs: Inputs) -> Inputs:
    if "k" not in inputs:
        return {"function": decode, **inputs}
    return {"function": functools.partial(_append_and_decode, append, decode), **with_own_caches(inputs)}


def _prepare_kernels(interface: str = "kcli", **inputs: Any) -> Inputs:
    if interface == "kcli":
        return _prepare(append_kv, paged_decode, inputs)
    return {"function": _colossalai_call(interface == "colossalai-chunked", **inputs)}


def prepare_reference(interface: str = "kcli", **inputs: Any) -> Inputs:
    return _prepare(references.append_kv, references.paged_decode, inputs)


def reference(**inputs: Any) -> Any:
    return call(**prepare_reference(**inputs))


KERNELS = Provider(call, _prepare_kernels, triton=True)
