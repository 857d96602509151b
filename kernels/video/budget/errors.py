"""The sampled queries' errors, from partial results for each split of the keys."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.softmax import SoftmaxState, empty_state, merge_partials, softmax_finish
from kcli.kernels.runtime.integers import ceil_div
from kcli.kernels.runtime.launch import compiler_options
from kcli.kernels.video.budget.config import ErrorsConfig
from kcli.kernels.video.layout import BLOCK, BLOCK_TOKENS
from kcli.kernels.video.problem import configured_for

CHANNELS = tl.constexpr(16)  # of V, for each tile of queries


class Partials(NamedTuple):
    outputs: Tensor
    """fp32 [batch, heads, tiles, splits, thresholds + 1, 64, CHANNELS]. The last threshold is exact."""
    lses: Tensor


@triton.jit
def _partial_at(partials: Partials, index: tl.tensor) -> tl.tuple:
    rows = tl.cast(index, tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return partials.outputs + rows[:, None] * CHANNELS + tl.arange(0, CHANNELS)[None, :], partials.lses + rows


@triton.jit
def store_partial(partials: Partials, index: tl.tensor, state: SoftmaxState) -> None:
    output_ptr, lse_ptr = _partial_at(partials, index)
    row_max = tl.where(state.row_sum == 0, float("-inf"), state.row_max)
    normaliser, lse = softmax_finish(row_max, state.row_sum, True)
    tl.store(output_ptr, state.acc * normaliser[:, None])
    tl.store(lse_ptr, lse)


@triton.jit
def _merged_in(state: SoftmaxState, partials: Partials, index: tl.tensor) -> SoftmaxState:
    output_ptr, lse_ptr = _partial_at(partials, index)
    state = merge_partials(state, (tl.load(output_ptr),), (tl.load(lse_ptr),))
    return state


@triton.jit(do_not_specialize=["tiles", "splits", "slices"])
def errors_kernel(
    partials: Partials,
    squares_ptr: tl.tensor,
    tiles: tl.tensor,
    splits: tl.tensor,
    slices: tl.tensor,  # of V's channels
    LEVELS: tl.constexpr,
) -> None:
    """A CTA owns one tile of queries and one threshold."""
    level, unit = tl.program_id(0) % LEVELS, tl.program_id(0) // LEVELS
    head, tile = unit // tiles, unit % tiles
    sparse, dense = empty_state(BLOCK, CHANNELS), empty_state(BLOCK, CHANNELS)
    for split in range(unit * splits, (unit + 1) * splits):
        sparse = _merged_in(sparse, partials, split * (LEVELS + 1) + level)
        dense = _merged_in(dense, partials, split * (LEVELS + 1) + LEVELS)
    exact = dense.acc / dense.row_sum[:, None]
    error = sparse.acc / sparse.row_sum[:, None] - exact

    turns = tl.cdiv(tiles - tile % slices, slices)  # of these channels, which must weigh no more than others
    squares_ptr += (head * (LEVELS + 1) * tiles + tile) * BLOCK + tl.arange(0, BLOCK)
    tl.store(squares_ptr + level * tiles * BLOCK, tl.sum(error * error, 1) / turns)
    tl.store(squares_ptr + LEVELS * tiles * BLOCK, tl.sum(exact * exact, 1) / turns, level == 0)


def squared_errors(partials: Partials, q: Tensor) -> Tensor:
    """[batch, heads, thresholds + 1, queries]: each query's squared errors, and its squared norm."""
    batch, heads, tiles, splits, results, _ = partials.lses.shape
    squares = partials.lses.new_empty((batch, heads, results, tiles * BLOCK_TOKENS))
    errors_kernel[(batch * heads * tiles * (results - 1),)](
        partials,
        squares,
        tiles=tiles,
        splits=splits,
        slices=ceil_div(q.shape[3], CHANNELS.value),
        LEVELS=results - 1,
        **compiler_options(configured_for(ErrorsConfig(), q)),
    )
    return squares
