"""The calls that a case stands for: `write_kv` if it has new keys, and then `paged_attention`."""

import functools
from typing import Any

from kcli import references
from kcli.api import Inputs, Provider
from kcli.kernels import paged_attention, write_kv
from kcli.kernels.paged.prefill.config import PrefillConfig
from kcli.plugins.common import without_gluon
from kcli.plugins.paged.decode.calls import writing_first
from kcli.plugins.paged.peers import call

_PLACES = ("slots",)


def prepare_reference(**inputs: Any) -> Inputs:
    return writing_first(references.write_kv, references.paged_attention, _PLACES, **inputs)


def reference(**inputs: Any) -> Any:
    return call(**prepare_reference(**inputs))


KERNELS = Provider(call, functools.partial(writing_first, write_kv, paged_attention, _PLACES), triton=True)
PLAIN_TRITON = without_gluon(KERNELS, PrefillConfig)
BATCH_INVARIANT = Provider(
    functools.partial(call, batch_invariant=True),
    KERNELS.prepare,
    note="kcli with batch_invariant=True",
    triton=True,
    variant=True,
)
