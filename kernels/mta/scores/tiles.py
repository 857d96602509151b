"""Loading tiles of a causal matrix [B, C, L, L], as they are, as probabilities or shifted; and storing them.

A strided convolution is computed at stride 1, where its outputs lie `SPACING` apart. Stores skip the
positions in between, and loads find zeros there.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from kcli.kernels.common.numerics import is_within
from kcli.kernels.common.softmax import exp
from kcli.kernels.mta.scores.fragments import VECTOR
from kcli.kernels.runtime.compat import INTERPRETING

_INTERPRETING = tl.constexpr(INTERPRETING)


def is_unaligned(*lengths: int) -> bool:
    """Triton vectorises loads only where lengths and strides are multiples of 16."""
    return any(length % 16 for length in lengths)


class Strides(NamedTuple):
    batch: int
    channel: int
    row: int
    col: int


class SoftmaxStats(NamedTuple):
    row_max: tl.tensor
    normaliser: tl.tensor  # 1 / the sum of exponentials


class SparsemaxStats(NamedTuple):
    row_max: tl.tensor
    normaliser: tl.tensor  # 1 / the size of the support
    threshold: tl.tensor  # less the max


class Matrix(NamedTuple):
    pointer: tl.tensor
    strides: Strides
    length: tl.tensor


class Rows(NamedTuple):
    """Some rows of a causal matrix, from any of its channels."""

    pointers: tl.tensor  # to column 0
    last: tl.tensor  # the last visible column, which is the row's index, or −1 for a row that is not there
    end: tl.tensor  # of the columns to load: a multiple of VECTOR, so that loads stay vectorised
    length: tl.tensor
    stride_col: tl.tensor


@triton.jit
def open_rows(
    matrix: Matrix, batch: tl.tensor, channels: tl.tensor, rows: tl.tensor, SPACING: tl.constexpr = 1
) -> Rows:
    """A row outside the matrix reads as empty, and is not written."""
    matrix_ptr, strides, length = matrix
    rows = _from_unstrided(rows, SPACING)
    matrix_ptr += batch.to(tl.int64) * strides.batch
    pointers = matrix_ptr + channels.to(tl.int64) * strides.channel + rows.to(tl.int64) * strides.row
    last = tl.where((rows >= 0) & (rows < length), rows, -1)
    return Rows(pointers, last, tl.minimum((last + VECTOR) // VECTOR * VECTOR, length), length, strides.col)


@triton.jit
def _from_unstrided(positions: tl.tensor, SPACING: tl.constexpr) -> tl.tensor:
    if SPACING > 1:
        positions = tl.where(positions % SPACING == 0, positions // SPACING, -1)
    return positions


@triton.jit
def load_causal(
    rows: Rows, cols: tl.tensor, FILL: tl.constexpr, UNALIGNED: tl.constexpr = False, SHIFT: tl.constexpr = 0
) -> tl.tensor:
    """fp32 values at cols + SHIFT, with FILL above the diagonal and outside the matrix.

    UNALIGNED is for a tile [slots, VECTOR] whose rows are not aligned, and so load element by element.
    """
    pointers = (
        rows.pointers + cols.to(tl.int64) * rows.stride_col + SHIFT * tl.cast(rows.stride_col, tl.int64)
    )
    mask = is_within(cols + SHIFT, rows.end)
    if UNALIGNED:  # flattened column by column, so that each vector still lands in one thread
        flat = tl.load(tl.trans(pointers).reshape(mask.numel), mask=tl.trans(mask).reshape(mask.numel))
        tile = tl.trans(flat.reshape(VECTOR, mask.shape[0]))
    else:
        tile = tl.load(pointers, mask=mask)
    return tl.where(is_within(cols + SHIFT, rows.last + 1), tile.to(tl.float32), FILL)


@triton.jit
def store_causal(rows: Rows, cols: tl.tensor, tile: tl.tensor, SPACING: tl.constexpr = 1) -> None:
    """Writes zeros above the diagonal."""
    cols = _from_unstrided(cols, SPACING)
    pointers = rows.pointers + cols.to(tl.int64) * rows.stride_col
    tl.store(
        pointers, tl.where(cols <= rows.last, tile, 0.0), mask=(rows.last >= 0) & is_within(cols, rows.length)
    )


@triton.jit
def prefetch(rows: Rows, cols: tl.tensor) -> None:
    """Bring the cache lines that hold these columns into L2, without waiting for them or taking registers."""
    if not _INTERPRETING:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.u32 $0, 0; }",
            "=r,l,r",
            [rows.pointers + cols.to(tl.int64) * rows.stride_col, is_within(cols, rows.end).to(tl.int32)],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def load_stats(stats_ptr: tl.tensor, planes: tl.tensor, rows: Rows, SPARSE: tl.constexpr) -> tl.tuple:
    """What row_stats.py stored for these rows. A plane is batch · C + channel."""
    pointers = stats_ptr + (planes.to(tl.int64) * rows.length + rows.last) * (2 + SPARSE)
    row_max = tl.load(pointers, mask=rows.last >= 0, other=0.0)
    normaliser = tl.load(pointers + 1, mask=rows.last >= 0, other=0.0)
    if SPARSE:
        return SparsemaxStats(row_max, normaliser, tl.load(pointers + 2, mask=rows.last >= 0, other=0.0))
    else:
        return SoftmaxStats(row_max, normaliser)


@triton.jit
def load_probs(
    rows: Rows, cols: tl.tensor, stats: tl.tuple, UNALIGNED: tl.constexpr, SHIFT: tl.constexpr = 0
) -> tl.tensor:
    """The softmax or, given a threshold, the sparsemax of the scores at [rows, cols]."""
    below_max = load_causal(rows, cols, float("-inf"), UNALIGNED, SHIFT) - stats.row_max
    if len(stats) == 2:
        probs = exp(below_max) * stats.normaliser
    else:
        probs = tl.maximum(below_max - stats.threshold, 0.0, propagate_nan=tl.PropagateNan.ALL)
    return probs


@triton.jit
def load_source(
    rows: Rows,
    cols: tl.tensor,
    stats: tl.tuple,
    GEMM: tl.constexpr,
    UNALIGNED: tl.constexpr,
    SHIFT: tl.constexpr = 0,
) -> tl.tensor:
    """What a convolution reads: the probabilities or, if `stats` is empty, the output's gradient."""
    if len(stats) > 0:
        tile = load_probs(rows, cols, stats, UNALIGNED, SHIFT)
    elif GEMM.COL_STRIDE == 1:
        tile = load_causal(rows, cols, 0.0, UNALIGNED, SHIFT)
    else:
        tile = load_causal(rows, _from_unstrided(cols + SHIFT, GEMM.COL_STRIDE), 0.0, UNALIGNED)
    return tile


@triton.jit
def load_shifted(
    rows: Rows, cols: tl.tensor, stats: tl.tuple, GEMM: tl.constexpr, UNALIGNED: tl.constexpr
) -> tl.tuple:
    """A tile of `load_source` for each tap t, at cols − LEFT + t · COL_DILATION.

    A load that starts off a 16-byte boundary goes element by element. So only aligned tiles are loaded, one
    vector apart, and split into phases: phase p is element p of every vector. Any 8 consecutive phases make a
    shifted tile, without leaving the thread. The overlapping loads hit L1, and unused phases are dead code.
    """
    VECTORS: tl.constexpr = _vectors_under_taps(GEMM.LEFT, GEMM.TAPS, GEMM.COL_DILATION)
    phases: tl.tuple = ()
    for index in tl.static_range(len(VECTORS)):
        phases = phases + _to_phases(load_source(rows, cols, stats, GEMM, UNALIGNED, VECTORS[index] * VECTOR))
    tiles: tl.tuple = ()
    for tap in tl.static_range(GEMM.TAPS):
        tiles = tiles + (_from_phases(phases, _phase_of(tap * GEMM.COL_DILATION - GEMM.LEFT, VECTORS)),)
    return tiles


@triton.constexpr_function
def _vectors_under_taps(left: int, taps: int, dilation: int) -> tuple[int, ...]:
    return tuple(sorted({(tap * dilation - left + end) // 8 for tap in range(taps) for end in (0, 7)}))


@triton.constexpr_function
def _phase_of(col: int, vectors: tuple[int, ...]) -> int:
    return list(vectors).index(col // 8) * 8 + col % 8


@triton.jit
def _to_phases(tile: tl.tensor) -> tl.tuple:
    # Not the inverse of `_from_phases`: Triton 3.9 would cancel the joins, which set the operand's layout.
    low, high = tl.split(tl.permute(tl.reshape(tile, [tile.shape[0], 2, 2, 2]), 0, 3, 2, 1))
    p01, p23 = tl.split(low)
    p45, p67 = tl.split(high)
    return tl.split(p01) + tl.split(p23) + tl.split(p45) + tl.split(p67)


@triton.jit
def _from_phases(p: tl.tuple, FIRST: tl.constexpr) -> tl.tensor:
    even = tl.join(tl.join(p[FIRST], p[FIRST + 4]), tl.join(p[FIRST + 2], p[FIRST + 6]))
    odd = tl.join(tl.join(p[FIRST + 1], p[FIRST + 5]), tl.join(p[FIRST + 3], p[FIRST + 7]))
    return tl.reshape(tl.join(even, odd), [even.shape[0], VECTOR])
