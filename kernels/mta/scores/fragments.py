"""Tiles that take values from memory to the tensor cores and back without leaving their thread.

A tile is [slots, RUN]: each slot is one run of columns of one row, and Triton deals the slots to a program's
threads in turn. The tensor cores want the axis that a product sums over across 4 neighbouring threads, and
the other axis across 8 such groups. So that is where the rows and runs are placed, and the reshapes below
only rename registers. A product does not mind the order of the axis that it sums over. Where an operand was
made by `tl.join`, as the shifted tiles are, Triton gives each thread 4 neighbours on that axis, not 2.

Only speed rests on this: with another dealing, as for fp32, Triton moves the values itself.
"""

import triton
import triton.language as tl

RUN = tl.constexpr(8)  # columns in a 16-byte load of 16-bit values


@triton.jit
def summing_rows(ROWS: tl.constexpr, COLS: tl.constexpr) -> tl.tuple:
    """Rows and columns of a tile whose rows are summed over, or of the product. A warp takes 64 columns."""
    slot = tl.arange(0, ROWS * COLS // RUN)[:, None]
    turn, run, lane = slot // (4 * COLS // RUN), slot // 4 % (COLS // RUN), slot % 4
    return turn // 2 * 8 + lane * 2 + turn % 2, run * RUN + tl.arange(0, RUN)[None, :]


@triton.jit
def as_cols_by_rows(tile: tl.tensor, COLS: tl.constexpr) -> tl.tensor:
    """[warps, 64, ROWS]: a batch of products, one for each warp."""
    ROWS: tl.constexpr = tile.numel // COLS
    tile = tl.reshape(tile, [ROWS // 16, 4, COLS // 64, 8, 4, 2, 4])
    return tl.reshape(tl.permute(tile, 2, 6, 5, 3, 0, 4, 1), [COLS // 64, 64, ROWS])


@triton.jit
def from_cols_by_rows(product: tl.tensor) -> tl.tensor:
    tile = tl.reshape(product, [product.shape[0], 4, 2, 8, product.shape[2] // 8, 4, 2])
    return tl.reshape(tl.permute(tile, 4, 6, 0, 3, 5, 2, 1), [product.numel // RUN, RUN])


@triton.jit
def row_in_thread_order(place: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """The row of `summing_rows` at this place, when each of the 4 threads' rows are listed together."""
    lane, turn = place // (ROWS // 4), place % (ROWS // 4)
    return turn // 2 * 8 + lane * 2 + turn % 2


@triton.jit
def place_in_thread_order(row: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return row // 2 % 4 * (ROWS // 4) + row // 8 * 2 + row % 2


@triton.jit
def load_for_each_warp(
    matrix_ptr: tl.tensor, WARPS: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr
) -> tl.tensor:
    """The factor [WARPS, ROWS, OUTPUTS] for `as_cols_by_rows`, from [OUTPUTS, ROWS in thread order]."""
    slot = tl.arange(0, OUTPUTS // 8 * WARPS * 32)[:, None]
    quarter = slot // (WARPS * 32) * 32 + slot % 32
    tile = tl.load(matrix_ptr + quarter * (ROWS // 4) + tl.arange(0, ROWS // 4)[None, :])
    tile = tl.reshape(tile, [OUTPUTS // 8, WARPS, 8, 4, ROWS // 16, 4])
    return tl.reshape(tl.permute(tile, 1, 4, 3, 5, 0, 2), [WARPS, ROWS, OUTPUTS])


@triton.jit
def summing_cols(ROWS: tl.constexpr, COLS: tl.constexpr) -> tl.tuple:
    """Rows and columns of one warp's tile whose columns are summed over."""
    slot = tl.arange(0, ROWS * COLS // RUN)[:, None]
    return slot // 4 % ROWS, (slot // (4 * ROWS) * 4 + slot % 4) * RUN + tl.arange(0, RUN)[None, :]


@triton.jit
def as_rows_by_cols(tile: tl.tensor, COLS: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = tile.numel // COLS
    tile = tl.reshape(tile, [COLS // 32, ROWS, 4, 2, 4])
    return tl.reshape(tl.permute(tile, 1, 0, 3, 2, 4), [ROWS, COLS])
