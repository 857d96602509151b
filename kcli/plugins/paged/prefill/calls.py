"""The calls that a case stands for: `write_kv` if it has new keys, and then `paged_attention`."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from kcli import references
from kcli.api import Inputs, Provider
from kcli.kernels import paged_attention, write_kv
from kcli.kernels.paged.prefill.config import PrefillConfig
from kcli.kernels.runtime.config import override
from kcli.plugins.paged.decode.calls import call, with_own_caches

_WRITTEN_WITH = ("k_cache", "v_cache", "k_scale", "v_scale")


def _write_and_attend(
    write: Callable[..., None], attend: Callable[..., Any], k: Tensor, v: Tensor, slots: Tensor, **inputs: Any
) -> Any:
    write(k, v, slots=slots, **{name: inputs[name] for name in _WRITTEN_WITH})
    return attend(**inputs)


def _prepare(write: Callable[..., None], attend: Callable[..., Any], **inputs: Any) -> Inputs:
    if "k" not in inputs:
        return {"function": attend, **inputs}
    return {"function": functools.partial(_write_and_attend, write, attend), **with_own_caches(inputs)}


def prepare_reference(**inputs: Any) -> Inputs:
    return _prepare(references.write_kv, references.paged_attention, **inputs)


def reference(**inputs: Any) -> Any:
    return call(**prepare_reference(**inputs))


def _without_gluon(**arguments: Any) -> Any:
    with override(PrefillConfig, gluon=0):
        return call(**arguments)


KERNELS = Provider(call, functools.partial(_prepare, write_kv, paged_attention), triton=True)
PLAIN_TRITON = Provider(
    _without_gluon,
    KERNELS.prepare,
    note="kcli's own plain Triton kernel; its host time includes choosing it",
    triton=True,
    variant=True,
)
