"""The online softmax."""

from typing import NamedTuple

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)


class SoftmaxState(NamedTuple):
    """Attention over the keys so far."""

    acc: tl.tensor  # [rows, channels], not yet normalised
    row_max: tl.tensor
    row_sum: tl.tensor


@triton.jit
def empty_state(ROWS: tl.constexpr, CHANNELS: tl.constexpr) -> SoftmaxState:
    row_max = tl.full([ROWS], float("-inf"), tl.float32)
    return SoftmaxState(tl.zeros([ROWS, CHANNELS], tl.float32), row_max, tl.zeros([ROWS], tl.float32))


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """One multiply and one `ex2`. `tl.exp` adds three instructions for subnormal results."""
    return tl.exp2(x * LOG2_E)


@triton.jit
def finite_max(row_max: tl.tensor) -> tl.tensor:
    """The max to subtract from a row's scores: 0 for an empty row, since −inf − (−inf) is NaN."""
    return tl.where(row_max == float("-inf"), 0.0, row_max)


@triton.jit
def softmax_step(
    scores: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    BASE_2: tl.constexpr = False,
    scale: tl.tensor = 1.0,
) -> tl.tuple:
    """Fold a tile [rows, keys] into an online softmax that starts from max −inf and sum 0.

    `scale` must not be negative. It is free: one FMA applies it and subtracts the max.
    Returns the tile's unnormalised weights, the factor for earlier weights, and the new max and sum.
    """
    new_max = tl.maximum(row_max, tl.max(scores, axis=1) * scale)
    shift = finite_max(new_max)
    power: tl.constexpr = 1.0 if BASE_2 else LOG2_E
    weights = tl.exp2((scores * scale - shift[:, None]) * power)
    rescale = tl.exp2((row_max - shift) * power)
    return weights, rescale, new_max, row_sum * rescale + tl.sum(weights, axis=1)


@triton.jit
def softmax_finish(row_max: tl.tensor, row_sum: tl.tensor, BASE_2: tl.constexpr = False) -> tl.tuple:
    """The factor that normalises the weights, and the log-sum-exp, which is −inf for an empty row."""
    row_sum = tl.where(row_sum == 0.0, 1.0, row_sum)
    return 1.0 / row_sum, row_max + (tl.log2(row_sum) if BASE_2 else tl.log(row_sum))


@triton.jit
def merge_partials(state: SoftmaxState, outputs: tl.tuple, lses: tl.tuple) -> SoftmaxState:
    """Fold normalised outputs [rows, channels] and their LSEs [rows], in base 2, into a state."""
    new_max = state.row_max
    for step in tl.static_range(len(lses)):
        new_max = tl.maximum(new_max, lses[step])
    shift = finite_max(new_max)
    rescale = tl.exp2(state.row_max - shift)
    row_sum, acc = state.row_sum * rescale, state.acc * rescale[:, None]
    for step in tl.static_range(len(lses)):
        weights = tl.exp2(lses[step] - shift)
        row_sum, acc = row_sum + weights, acc + weights[:, None] * outputs[step]
    return SoftmaxState(acc, new_max, row_sum)
