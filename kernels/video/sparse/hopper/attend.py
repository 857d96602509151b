"""A consumer warpgroup's steps through an item's tiles.

On tiles that are not private, a step issues its own Q·Kᵀ and the previous tile's P·V together, and finds the
maxima while P·V runs. During its exponentials, the other warpgroup has the tensor cores.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from kcli.kernels.common.hopper.hints import computed_now, packed, unpacked
from kcli.kernels.common.hopper.layouts import accumulator, split_columns
from kcli.kernels.common.hopper.ring import Ring, buffer_of, release, stage_of, wait_for
from kcli.kernels.common.hopper.softmax import (
    finish_weights,
    rescaled,
    start_weights,
    subtract_max,
    thread_sums,
)
from kcli.kernels.runtime.compat import reinterpret
from kcli.kernels.video.layout import BLOCK
from kcli.kernels.video.sparse.hopper.item import TILE


class State(NamedTuple):
    acc: gl.tensor
    row_max: gl.tensor
    sums: gl.tensor  # see `thread_sums`


@gluon.jit
def _zeros(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.full([BLOCK, COLUMNS], 0.0, gl.float32, accumulator(COLUMNS))


@gluon.jit
def empty_state(BLOCK_D: gl.constexpr) -> State:
    row_max = gl.full([BLOCK], float("-inf"), gl.float32, gl.SliceLayout(1, accumulator(TILE)))
    return State(_zeros(BLOCK_D), row_max, thread_sums(_zeros(TILE)))


@gluon.jit
def _as_operand(weights: gl.tensor, acc: gl.tensor) -> gl.tensor:
    return gl.convert_layout(weights, gl.DotOperandLayout(0, acc.type.layout, 2))


@gluon.jit
def _like(x: gl.tensor, other: gl.tensor) -> gl.tensor:
    return gl.convert_layout(x, other.type.layout, assert_trivial=True)


@gluon.jit
def _own_half(ring: Ring, step: gl.tensor, PART: gl.constexpr) -> gl.shared_memory_descriptor:
    tiles = ring.buffers
    halves = reinterpret(tiles, tiles.dtype, [2 * tiles.shape[0], BLOCK, tiles.shape[2]], tiles.layout)
    return halves.index(stage_of(ring, step) * 2 + PART)


@gluon.jit
def attend_private(
    state: State, q: gl.tensor, k: Ring, v: Ring, step: gl.tensor, scale: gl.tensor, PART: gl.constexpr
) -> State:
    wait_for(k.full, step)
    scores = warpgroup_mma(q, _own_half(k, step, PART).permute((1, 0)), _zeros(BLOCK), use_acc=False)
    release(k, step)
    row_max = gl.convert_layout(state.row_max, gl.SliceLayout(1, scores.type.layout), assert_trivial=True)
    scores, rescale, row_max = subtract_max(scores, row_max, scale)
    weights = gl.exp2(scores)
    sums = rescaled(state.sums, rescale) + _like(thread_sums(weights), state.sums)
    p, acc = _as_operand(weights.to(q.dtype), state.acc), rescaled(state.acc, rescale)
    wait_for(v.full, step)
    acc = warpgroup_mma(p, _own_half(v, step, PART), acc)
    release(v, step)
    return State(acc, _like(row_max, state.row_max), sums)


@gluon.jit
def _columns() -> gl.tensor:
    return gl.arange(0, TILE, gl.SliceLayout(0, accumulator(TILE)))


@gluon.jit
def _with_weights(state: State, weights: gl.tensor, rescale: gl.tensor, DTYPE: gl.constexpr) -> gl.tuple:
    """The state, which still lacks the tile's P·V, and P."""
    sums = computed_now(rescaled(state.sums, rescale) + thread_sums(weights))
    pairs = computed_now(packed(weights.to(DTYPE)))
    return State(rescaled(state.acc, rescale), state.row_max, sums), pairs


@gluon.jit
def first_tile(
    state: State,
    q: gl.tensor,
    k: Ring,
    step: gl.tensor,
    scale: gl.tensor,
    keys: gl.tensor,
    bias_ptr: gl.tensor,
    has_bias: gl.tensor,
) -> gl.tuple:
    """Only so many of its keys are visible."""
    bias = gl.load(bias_ptr + _columns(), has_bias, 0.0)
    lane, columns = split_columns(_columns())
    bias = gl.where(columns < keys - lane, bias, float("-inf"))
    wait_for(k.full, step)
    products = warpgroup_mma(q, buffer_of(k, step).permute((1, 0)), _zeros(TILE), use_acc=False)
    release(k, step)
    logs, rescale, row_max = subtract_max(products * scale + bias[None, :], state.row_max, 1.0)
    return _with_weights(State(state.acc, row_max, state.sums), gl.exp2(logs), rescale, q.dtype)


@gluon.jit
def next_tile(
    state: State,
    weights: gl.tensor,
    q: gl.tensor,
    k: Ring,
    v: Ring,
    step: gl.tensor,
    scale: gl.tensor,
    bias_ptr: gl.tensor,  # or None
) -> gl.tuple:
    if bias_ptr is not None:
        bias = gl.load(bias_ptr + _columns())
    p = _as_operand(unpacked(weights, q.dtype), state.acc)
    wait_for(k.full, step)
    scores = warpgroup_mma(q, buffer_of(k, step).permute((1, 0)), _zeros(TILE), use_acc=False, is_async=True)
    wait_for(v.full, step - 1)
    acc = warpgroup_mma(p, buffer_of(v, step - 1), state.acc, is_async=True)

    scores = warpgroup_mma_wait(1, deps=[scores])
    release(k, step)
    if bias_ptr is not None:
        logs, rescale, row_max = subtract_max(scores * scale + bias[None, :], state.row_max, 1.0)
    else:
        logs, rescale, row_max = subtract_max(scores, state.row_max, scale)
    logs, rescale = start_weights(logs), computed_now(rescale)
    if step < 0:  # never, but a branch keeps ptxas from moving the next wait up
        wait_for(v.full, step)
    acc, p = warpgroup_mma_wait(0, deps=[acc, p])
    release(v, step - 1)

    return _with_weights(State(acc, row_max, state.sums), finish_weights(logs), rescale, q.dtype)


@gluon.jit
def last_product(state: State, weights: gl.tensor, v: Ring, step: gl.tensor) -> State:
    wait_for(v.full, step)
    acc = warpgroup_mma(
        _as_operand(unpacked(weights, v.buffers.dtype), state.acc), buffer_of(v, step), state.acc
    )
    release(v, step)
    return State(acc, state.row_max, state.sums)
