"""Tile layouts that go from global memory to `mma.sync` fragments and back with no layout conversion.

A tile is [slots, VECTOR]. Each slot is one 16-byte vector of one row, and Triton assigns the slots to a CTA's
threads round-robin. An MMA wants its reduction axis across the 4 threads of a quad, and its other axis across
the 8 quads. Rows and vectors are put in the slots accordingly, so the reshapes below only rename registers.
The order along the reduction axis does not matter. If `tl.join` made an operand, as it does the shifted
tiles, Triton gives each thread 4 adjacent elements on that axis (kWidth 4) instead of 2.

Only speed depends on this. With another layout, as in fp32, Triton converts it.
"""

import triton
import triton.language as tl

VECTOR = tl.constexpr(8)  # columns in a 16-byte load of 16-bit values


@triton.jit
def reduced_rows(ROWS: tl.constexpr, COLS: tl.constexpr) -> tl.tuple:
    """Rows and columns of an operand reduced over its rows, or of the result. A warp has 64 columns."""
    slot = tl.arange(0, ROWS * COLS // VECTOR)[:, None]
    repeat, vector, lane = slot // (4 * COLS // VECTOR), slot // 4 % (COLS // VECTOR), slot % 4
    return repeat // 2 * 8 + lane * 2 + repeat % 2, vector * VECTOR + tl.arange(0, VECTOR)[None, :]


@triton.jit
def as_cols_by_rows(tile: tl.tensor, COLS: tl.constexpr) -> tl.tensor:
    """[warps, 64, ROWS]: a batch of MMA operands, one for each warp."""
    ROWS: tl.constexpr = tile.numel // COLS
    tile = tl.reshape(tile, [ROWS // 16, 4, COLS // 64, 8, 4, 2, 4])
    return tl.reshape(tl.permute(tile, 2, 6, 5, 3, 0, 4, 1), [COLS // 64, 64, ROWS])


@triton.jit
def from_cols_by_rows(product: tl.tensor) -> tl.tensor:
    tile = tl.reshape(product, [product.shape[0], 4, 2, 8, product.shape[2] // 8, 4, 2])
    return tl.reshape(tl.permute(tile, 4, 6, 0, 3, 5, 2, 1), [product.numel // VECTOR, VECTOR])


@triton.jit
def in_row_order(tile: tl.tensor, COLS: tl.constexpr) -> tl.tensor:
    """[ROWS, COLS], from the slots of `reduced_rows`."""
    ROWS: tl.constexpr = tile.numel // COLS
    tile = tl.reshape(tile, [ROWS // 8, 2, COLS // VECTOR, 4, VECTOR])
    return tl.reshape(tl.permute(tile, 0, 3, 1, 2, 4), [ROWS, COLS])


@triton.jit
def row_in_thread_order(position: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """The row of `reduced_rows` at this position in thread order, which lists each thread's rows together."""
    lane, repeat = position // (ROWS // 4), position % (ROWS // 4)
    return repeat // 2 * 8 + lane * 2 + repeat % 2


@triton.jit
def thread_order_of(row: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return row // 2 % 4 * (ROWS // 4) + row // 8 * 2 + row % 2


@triton.jit
def load_per_warp(
    matrix_ptr: tl.tensor, WARPS: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr
) -> tl.tensor:
    """The second operand [WARPS, ROWS, OUTPUTS] from [OUTPUTS, ROWS in thread order]."""
    slot = tl.arange(0, OUTPUTS // 8 * WARPS * 32)[:, None]
    quarter = slot // (WARPS * 32) * 32 + slot % 32
    tile = tl.load(matrix_ptr + quarter * (ROWS // 4) + tl.arange(0, ROWS // 4)[None, :])
    tile = tl.reshape(tile, [OUTPUTS // 8, WARPS, 8, 4, ROWS // 16, 4])
    return tl.reshape(tl.permute(tile, 1, 4, 3, 5, 0, 2), [WARPS, ROWS, OUTPUTS])


@triton.jit
def reduced_cols(ROWS: tl.constexpr, COLS: tl.constexpr) -> tl.tuple:
    """Rows and columns of one warp's operand that is reduced over its columns."""
    slot = tl.arange(0, ROWS * COLS // VECTOR)[:, None]
    return slot // 4 % ROWS, (slot // (4 * ROWS) * 4 + slot % 4) * VECTOR + tl.arange(0, VECTOR)[None, :]


@triton.jit
def as_rows_by_cols(tile: tl.tensor, COLS: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = tile.numel // COLS
    tile = tl.reshape(tile, [COLS // 32, ROWS, 4, 2, 4])
    return tl.reshape(tl.permute(tile, 1, 0, 3, 2, 4), [ROWS, COLS])
