"""The online softmax on an MMA's accumulator, in pieces that the main loop puts between its waits.

A thread holds a quarter of each of two rows. Within them, maxima and sums go in several independent chains.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kcli.kernels.common.hopper.hints import computed_now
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
    return gl.fma(scores, scale, -shift[:, None]), gl.exp2(row_max - shift), new_max


@gluon.jit
def _is_early(tile: gl.tensor) -> gl.tensor:
    columns = gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))[None, :]
    return (columns & -8) < tile.shape[1] // 4


@gluon.jit
def start_weights(logs: gl.tensor) -> gl.tensor:
    """Takes a quarter of the exponentials, which fits the time that the previous tile's P·V has left."""
    return computed_now(gl.where(_is_early(logs), gl.exp2(logs), logs))


@gluon.jit
def finish_weights(started: gl.tensor) -> gl.tensor:
    return gl.where(_is_early(started), started, gl.exp2(started))


@gluon.jit
def thread_sums(weights: gl.tensor) -> gl.tensor:
    """[rows, 8]. The rest of the sum needs shuffles, and is left until after the last tile."""
    return gl.sum(_by_quad(weights), 1)


@gluon.jit
def rescaled(tile: gl.tensor, rescale: gl.tensor) -> gl.tensor:
    return tile * _for_rows_of(tile, rescale)[:, None]
