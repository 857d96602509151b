"""Prefetching into L2."""

import triton
import triton.language as tl

from kcli.kernels.runtime.compat import INTERPRETING

_INTERPRETING = tl.constexpr(INTERPRETING)


@triton.jit
def prefetch_to_l2(pointers: tl.tensor, mask: tl.tensor) -> None:
    """It neither waits nor takes registers, and changes no value: so it may come before `pdl_wait`."""
    if not _INTERPRETING:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.u32 $0, 0; }",
            "=r,l,r",
            [pointers, mask.to(tl.int32)],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )
