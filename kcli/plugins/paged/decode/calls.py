"""The calls that a case stands for: `append_kv` if it has new keys, and then one of the two decoders."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from kcli import references
from kcli.api import Inputs, Provider
from kcli.kernels import append_kv, flash_decoding_attention, paged_decode
from kcli.kernels.paged.cache import CHUNK_BYTES
from kcli.plugins.paged.peers import call

_WRITTEN_WITH = ("k", "v", "k_cache", "v_cache", "k_scale", "v_scale")
_ONLY_FOR_WRITING = ("k", "v", "slots")
_PLACES = ("seq_lens", "block_tables")


def writing_first(
    write: Callable[..., None], attend: Callable[..., Any], places: Sequence[str], /, **inputs: Any
) -> Inputs:
    """Prepares `attend`, after `write` if there are new keys. The inputs `places` say where they go."""
    if "k" not in inputs:
        return {"function": attend, **inputs}

    def write_and_attend(**given: Any) -> Any:
        write(**{name: given[name] for name in (*_WRITTEN_WITH, *places)})
        return attend(**{name: value for name, value in given.items() if name not in _ONLY_FOR_WRITING})

    # A provider must leave its inputs as they are.
    own_caches = {name: copy.deepcopy(inputs[name]) for name in ("k_cache", "v_cache")}
    return {"function": write_and_attend, **inputs, **own_caches}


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


def _prepare_kernels(interface: str = "kcli", **inputs: Any) -> Inputs:
    if interface == "kcli":
        return writing_first(append_kv, paged_decode, _PLACES, **inputs)
    return {"function": _colossalai_call(interface == "colossalai-chunked", **inputs)}


def prepare_reference(interface: str = "kcli", **inputs: Any) -> Inputs:
    return writing_first(references.append_kv, references.paged_decode, _PLACES, **inputs)


def reference(**inputs: Any) -> Any:
    return call(**prepare_reference(**inputs))


KERNELS = Provider(call, _prepare_kernels, triton=True)
