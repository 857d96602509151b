"""What both merges do with a (token, head) row: which rows a program owns, and what an empty state weighs.

Outputs lie token by token, but log-sum-exps head by head. So a program takes a few heads of eight tokens,
whose log-sum-exps fill a 32-byte sector of memory, and each of its threads takes 16 bytes of one row.
"""

import functools
from typing import NamedTuple

import triton
import triton.language as tl

from kcli.kernels.runtime.device import ceil_div, next_power_of_2

_TILE_BYTES = 4096
_TOKENS_IN_A_SECTOR = 8


class RowTile(NamedTuple):
    tokens: int
    heads: int
    dim: int
    vector: int
    warps: int

    def programs(self, tokens: int, heads: int) -> int:
        return ceil_div(tokens, self.tokens) * ceil_div(heads, self.heads)


@functools.cache
def streaming_tile(heads: int, head_dim: int, itemsize: int) -> RowTile:
    elements = _TILE_BYTES // itemsize
    dim = min(max(next_power_of_2(head_dim), 16 // itemsize), elements)
    rows = elements // dim
    tile_heads = min(max(rows // _TOKENS_IN_A_SECTOR, 1), next_power_of_2(heads))
    return RowTile(rows // tile_heads, tile_heads, dim, 16 // itemsize, warps=8)


@triton.jit
def own_rows(
    vectors: tl.tensor,
    HEADS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tuple:
    """The tokens and heads [n, 1] and the channels [n, VECTOR] of these vectors [n, 1] of the program's tile.

    A vector may be a whole row. With one a thread, no weight has to pass through shared memory.
    """
    head_tiles: tl.constexpr = (HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    row, place = vectors // (BLOCK_DIM // VECTOR), vectors % (BLOCK_DIM // VECTOR)
    token = (tl.program_id(0) // head_tiles).to(tl.int64) * BLOCK_TOKENS + row // BLOCK_HEADS
    head = tl.program_id(0) % head_tiles * BLOCK_HEADS + row % BLOCK_HEADS
    return token, head.to(tl.int64), (place * VECTOR + tl.arange(0, VECTOR)[None, :]).to(tl.int64)


@triton.jit
def mark_empty(lse: tl.tensor) -> tl.tensor:
    """−inf for an empty state, which FlashAttention 2 marks with +inf."""
    return tl.where(lse == float("inf"), float("-inf"), lse)


@triton.jit
def weighted(output: tl.tensor, weight: tl.tensor, lse: tl.tensor) -> tl.tensor:
    """An empty state's output may be NaN, which its weight of 0 would not cancel."""
    return tl.where(lse == float("-inf"), 0.0, output.to(tl.float32)) * weight
