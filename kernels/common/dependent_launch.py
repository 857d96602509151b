"""Programmatic dependent launch: on sm_90 and later, a kernel may start before the one ahead of it has ended.

That hides a microsecond or more of launch latency. A kernel launched with `early_launch` takes a constant
`EARLY`, and must call `wait_for_previous` before it touches memory that earlier work may use.
"""

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from kcli.kernels.runtime.device import COMPILER_OPTIONS, is_hopper_or_later


@functools.cache
def early_launch(device: torch.device) -> dict[str, bool]:
    """A launch's keywords, in place of `COMPILER_OPTIONS`."""
    if is_hopper_or_later(device):
        return COMPILER_OPTIONS | {"EARLY": True, "launch_pdl": True}
    return COMPILER_OPTIONS | {"EARLY": False}


@triton.jit
def wait_for_previous(EARLY: tl.constexpr) -> None:
    if EARLY:
        gdc_wait()


@triton.jit
def let_next_start(EARLY: tl.constexpr) -> None:
    """The next kernel, if launched early, starts once every program has called this or ended."""
    if EARLY:
        gdc_launch_dependents()
