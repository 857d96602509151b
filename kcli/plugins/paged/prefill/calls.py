"""The calls that a case stands for: `write_kv` if it has new keys, and then `paged_attention`."""

import functools
from typing import Any

from kcli import references
from kcli.api import Inputs, Provider
from kcli.kernels import paged_attention, write_kv
from kcli.kernels.paged.prefill.config import PrefillConfig
from kcli.kernels.runtime.config import override
from kcli.plugins.common import PLAIN_TRITON_NOTE
from kcli.plugins.paged.decode.calls import call, writing_first

_PLACES = ("slots",)


def prepare_reference(**inputs: Any) -> Inputs:
    return writing_first(references.write_kv, references.paged_attention, _PLACES, **inputs)


def reference(**inputs: Any) -> Any:
    return call(**prepare_reference(**inputs))


def _without_gluon(**arguments: Any) -> Any:
    with override(PrefillConfig, gluon=0):
        return call(**arguments)


KERNELS = Provider(call, functools.partial(writing_first, write_kv, paged_attention, _PLACES), triton=True)
PLAIN_TRITON = Provider(
    _without_gluon,
    KERNELS.prepare,
    note=PLAIN_TRITON_NOTE,
    triton=True,
    variant=True,
)
BATCH_INVARIANT = Provider(
    functools.partial(call, batch_invariant=True),
    KERNELS.prepare,
    note="kcli with batch_invariant=True",
    triton=True,
    variant=True,
)
