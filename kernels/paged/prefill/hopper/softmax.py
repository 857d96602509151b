"""The online softmax on an MMA's accumulator, in pieces that the main loop puts between its waits.

A thread holds a quarter of each of two rows. Within them, maxima and sums go in several independent chains.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kcli.kernels.common.softmax import finite_max


@gluon.jit
def _by_quad(tile: gl.tensor) -> gl.tensor:
    """[rows, n, 8], where axis 1 lies within a thread."""
    return tile.reshape(tile.shape[0], tile.shape[1] // 8, 8)


@gluon.jit
def _for_rows_of(tile: gl.tensor, vector: gl.tensor) -> gl.tensor:
    return gl.convert_layout(vector, gl.SliceLayout(1, tile.type.layout), assert_trivial=True)


@gluon.jit
def subtract_max(scores: gl.tensor, row_max: gl.tensor, scale: gl.tensor) -> gl.tuple:
    """Returns the weights' logarithms, the factor for earlier weights, and the new max."""
    new_max = gl.maximum(row_max, _for_rows_of(scores, gl.max(gl.max(_by_quad(scores), 1), 1)) * scale)
    shift = finite_max(new_max)
    return scores * scale - shift[:, None], gl.exp2(row_max - shift), new_max


@gluon.jit
def thread_sums(weights: gl.tensor) -> gl.tensor:
    """[rows, 8]. The rest of the sum needs shuffles, and is left until after the last tile."""
    return gl.sum(_by_quad(weights), 1)


@gluon.jit
def add_weights(sums: gl.tensor, rescale: gl.tensor, weights: gl.tensor) -> gl.tensor:
    return sums * _for_rows_of(sums, rescale)[:, None] + thread_sums(weights)


@gluon.constexpr_function
def _rescale_ptx(count: int) -> str:
    factors = 2 * count  # after the results and the accumulator. The first and third are of the two rows
    grew = f"setp.neu.f32 p, ${factors}, 1.0; setp.neu.or.f32 p, ${factors + 2}, 1.0, p;"
    products = "".join(f"mul.f32 ${n}, ${n}, ${factors + n};" for n in range(count))
    return f"{{ .reg .pred p; {grew} vote.sync.any.pred p, p, -1; @!p bra.uni done; {products} done: }}"


@gluon.constexpr_function
def _rescale_constraints(count: int) -> str:
    return ",".join(["=f"] * count + [str(n) for n in range(count)] + ["f"] * count)


@gluon.jit
def rescaled(acc: gl.tensor, rescale: gl.tensor) -> gl.tensor:
    """acc · rescale. A warp skips it if none of its rows' maxima grew, which is usual after a few tiles."""
    COUNT: gl.constexpr = acc.shape[1] // 2  # a thread's elements
    operands = acc, _for_rows_of(acc, rescale)[:, None]
    return gl.inline_asm_elementwise(
        _rescale_ptx(COUNT), _rescale_constraints(COUNT), operands, gl.float32, False, COUNT
    )


@gluon.jit
def computed_now(x: gl.tensor) -> gl.tensor:
    """LLVM would sink x's computation to its first use."""
    return gl.inline_asm_elementwise("", "=f,0", [x], gl.float32, False, 1)
