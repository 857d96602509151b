"""The calls that a case stands for: `write_kv` if it has new keys, and then `paged_attention`."""

import functools
from types import ModuleType
from typing import Any

from torch import Tensor

from kcli import kernels, references
from kcli.api import Inputs, Provider
from kcli.kernels.paged.prefill.config import PrefillConfig
from kcli.kernels.runtime.config import override
from kcli.plugins.paged.decode.calls import call, with_own_caches

_WRITTEN_WITH = ("k_cache", "v_cache", "k_scale", "v_scale")


def _write_and_attend(library: ModuleType, k: Tensor, v: Tensor, slots: Tensor, **inputs: Any) -> Any:
    library.write_kv(k, v, slots=slots, **{name: inputs[name] for name in _WRITTEN_WITH})
    return library.paged_attention(**inputs)


def prepare(library: ModuleType, **inputs: Any) -> Inputs:
    if "k" not in inputs:
        return {"function": library.paged_attention, **inputs}
    return {"function": functools.partial(_write_and_attend, library), **with_own_caches(inputs)}


def reference(**inputs: Any) -> Any:
    return call(**prepare(references, **inputs))


def _without_gluon(**arguments: Any) -> Any:
    with override(PrefillConfig, gluon=0):
        return call(**arguments)


KERNELS = Provider(call, functools.partial(prepare, kernels), triton=True)
PLAIN_TRITON = Provider(
    _without_gluon,
    KERNELS.prepare,
    note="kcli's own plain Triton kernel; its host time includes choosing it",
    triton=True,
    variant=True,
)
