"""TMA loads an fp8 tile in pairs, as if it were fp16."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kcli.kernels.common.fp8 import from_fp8


@gluon.jit
def from_pairs(loaded: gl.tensor, FORMAT: gl.constexpr) -> gl.tensor:
    """[rows, columns / 2] as fp16 [rows, columns]."""
    pairs = loaded.to(gl.uint16, bitcast=True)
    codes = gl.join(pairs, pairs >> 8).reshape(loaded.shape[0], 2 * loaded.shape[1])
    return from_fp8(codes.to(gl.uint8), FORMAT, True)
