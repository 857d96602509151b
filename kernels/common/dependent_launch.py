"""Programmatic dependent launch (PDL): from sm_90, a kernel may start before the one ahead of it has ended.

That hides a microsecond or more of launch latency. A kernel launched with `pdl_options` takes a constant
`PDL`, and must call `pdl_wait` before it touches memory that earlier work may use.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def pdl_wait(PDL: tl.constexpr) -> None:
    if PDL:
        gdc_wait()


@triton.jit
def pdl_launch_dependents(PDL: tl.constexpr) -> None:
    """The next kernel, if it uses PDL, starts once every CTA has called this or ended."""
    if PDL:
        gdc_launch_dependents()
