"""Hints that steer LLVM and ptxas. None changes a value."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def computed_now(x: gl.tensor) -> gl.tensor:
    """LLVM would sink x's computation to its first use."""
    return gl.inline_asm_elementwise("", "=r,0", [x], x.dtype, False, 32 // x.dtype.primitive_bitwidth)


@gluon.jit
def uniform(condition: gl.tensor) -> gl.tensor:
    """ptxas cannot tell that all threads agree on it, and would treat the whole loop as divergent."""
    ptx: gl.constexpr = (
        "{ .reg .pred p; setp.ne.s32 p, $1, 0; vote.sync.any.pred p, p, -1; selp.s32 $0, 1, 0, p; }"
    )
    return gl.inline_asm_elementwise(ptx, "=r,r", [condition.to(gl.int32)], gl.int32, False, 1) != 0


@gluon.jit
def opaque(COUNT: gl.constexpr) -> gl.tensor:
    """COUNT, as the compilers cannot know it. The grid must have one axis.

    It keeps a loop from being unrolled: all roles' code competes for one small instruction cache.
    """
    return gl.num_programs(1) + (COUNT - 1)


@gluon.jit
def packed(tile: gl.tensor) -> gl.tensor:
    """16-bit elements in pairs, for the loop's next step. LLVM would give each a register of its own."""
    pairs = gl.inline_asm_elementwise("mov.b32 $0, $2;", "=r,=r,r", [tile], gl.int32, True, 2)
    return gl.split(pairs.reshape(tile.shape[0], tile.shape[1] // 2, 2))[0]


@gluon.jit
def unpacked(pairs: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    twice = gl.join(pairs, pairs).reshape(pairs.shape[0], pairs.shape[1] * 2)
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [twice], DTYPE.value, False, 2)
