"""What both merges do with a (token, head) row: which rows a CTA owns, and what an empty state weighs."""

from typing import NamedTuple

import triton
import triton.language as tl


class RowStrides(NamedTuple):
    token: int
    head: int
    dim: int


class LseStrides(NamedTuple):
    head: int
    token: int


@triton.jit
def cta_rows(
    vectors: tl.tensor,
    HEADS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tuple:
    """The tokens and heads [n, 1] and the channels [n, VECTOR] of these vectors [n, 1] of the CTA's tile.

    A vector may be a whole row. With one vector a thread, no weight has to pass through shared memory.
    """
    head_tiles: tl.constexpr = (HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    row, in_row = vectors // (BLOCK_DIM // VECTOR), vectors % (BLOCK_DIM // VECTOR)
    token = (tl.program_id(0) // head_tiles).to(tl.int64) * BLOCK_TOKENS + row // BLOCK_HEADS
    head = tl.program_id(0) % head_tiles * BLOCK_HEADS + row % BLOCK_HEADS
    return token, head.to(tl.int64), (in_row * VECTOR + tl.arange(0, VECTOR)[None, :]).to(tl.int64)


@triton.jit
def mark_empty(lse: tl.tensor) -> tl.tensor:
    """−inf for an empty state, which FlashAttention 2 marks with +inf."""
    return tl.where(lse == float("inf"), float("-inf"), lse)


@triton.jit
def weighted(output: tl.tensor, weight: tl.tensor, lse: tl.tensor) -> tl.tensor:
    """An empty state's output may be NaN, which its weight of 0 would not cancel."""
    return tl.where(lse == float("-inf"), 0.0, output.to(tl.float32)) * weight
