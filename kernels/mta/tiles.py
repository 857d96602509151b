"""Tiles of a causal matrix: loaded plain, as softmax probabilities or shifted along the keys, and stored.

`row_ptrs` [rows] point at column 0. `last` [rows] is each row's last visible column, which is its own index,
or −1 for a row outside the matrix. `stats` comes from `load_stats`.
"""

import triton
import triton.language as tl

from kcli.kernels.common.numerics import exp

RUN = tl.constexpr(8)  # columns that one thread holds after a 16-byte load of 16-bit values
STAGES = 1  # for kernels that call `load_shifted`: pipelining would fetch each overlapping tile in full


@triton.jit
def last_visible(rows: tl.tensor, wanted: tl.tensor, length: tl.tensor) -> tl.tensor:
    return tl.where(wanted & (rows >= 0) & (rows < length), rows, -1)


@triton.jit
def load_causal(
    row_ptrs: tl.tensor,
    last: tl.tensor,
    cols: tl.tensor,
    length: tl.tensor,
    stride_col: tl.tensor,
    FILL: tl.constexpr,
) -> tl.tensor:
    """[rows, cols], with FILL above the diagonal and outside the matrix."""
    # A mask that changes only every 16 columns keeps the load wide; the exact one applies in registers.
    end = tl.minimum((last + 16) // 16 * 16, length)
    cols = cols[None, :]
    pointers = row_ptrs[:, None] + cols.to(tl.int64) * stride_col
    tile = tl.load(pointers, mask=(cols >= 0) & (cols < end[:, None]), other=FILL)
    return tl.where(cols <= last[:, None], tile, FILL)


@triton.jit
def store_causal(
    matrices_ptr: tl.tensor,
    planes: tl.tensor,
    last: tl.tensor,
    cols: tl.tensor,
    length: tl.tensor,
    tile: tl.tensor,
) -> None:
    """Write [rows, cols] of a contiguous [B·C, L, L], with zeros above the diagonal."""
    cols, last = cols[None, :], last[:, None]
    pointers = matrices_ptr + ((planes * length)[:, None] + last) * length + cols
    tl.store(pointers, tl.where(cols <= last, tile, 0.0), mask=(last >= 0) & (cols < length))


@triton.jit
def load_stats(stats_ptr: tl.tensor, planes: tl.tensor, last: tl.tensor, length: tl.tensor) -> tl.tuple:
    """Each row's maximum and normaliser, from [B·C, L, 2]; nothing if `stats_ptr` is None."""
    stats: tl.tuple = ()
    if stats_ptr is not None:
        pointers = stats_ptr + (planes * length + last) * 2
        stats = tl.load(pointers, mask=last >= 0, other=0.0), tl.load(pointers + 1, mask=last >= 0, other=0.0)
    return stats


@triton.jit
def load_probs(
    row_ptrs: tl.tensor,
    last: tl.tensor,
    cols: tl.tensor,
    length: tl.tensor,
    stride_col: tl.tensor,
    stats: tl.tuple,
) -> tl.tensor:
    """The causal softmax of the scores at [rows, cols], in fp32."""
    row_max, normaliser = stats
    scores = load_causal(row_ptrs, last, cols, length, stride_col, float("-inf"))
    return exp(scores.to(tl.float32) - row_max[:, None]) * normaliser[:, None]


@triton.jit
def load_shifted(
    row_ptrs: tl.tensor,
    last: tl.tensor,
    first_col: tl.tensor,
    length: tl.tensor,
    stride_col: tl.tensor,
    stats: tl.tuple,
    LEFT: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> tl.tuple:
    """TAPS tiles [rows, BLOCK_COLS], of which tile t starts at column first_col − LEFT + t.

    A load that starts off a 16-byte boundary goes element by element. So only aligned tiles are loaded, a run
    apart, and split into phases: phase p is column p of every run. Any 8 phases in a row make a shifted tile,
    within the thread. The overlapping loads hit the L1 cache, and unused phases are never computed.
    """
    RUNS_BEFORE: tl.constexpr = (LEFT + RUN - 1) // RUN
    FIRST_PHASE: tl.constexpr = RUNS_BEFORE * RUN - LEFT
    phases = ()
    for run in tl.static_range((FIRST_PHASE + TAPS + 2 * RUN - 2) // RUN):
        cols = first_col + (run - RUNS_BEFORE) * RUN + tl.arange(0, BLOCK_COLS)
        if len(stats) == 0:
            tile = load_causal(row_ptrs, last, cols, length, stride_col, 0.0).to(tl.float32)
        else:
            tile = load_probs(row_ptrs, last, cols, length, stride_col, stats)
        phases = phases + _to_phases(tile)
    tiles: tl.tuple = ()
    for tap in tl.static_range(TAPS):
        # Cast last: Triton 3.6 fails to compile a product whose operand comes straight from a reshape.
        tiles = tiles + (_from_phases(phases, FIRST_PHASE + tap).to(row_ptrs.dtype.element_ty),)
    return tiles


@triton.jit
def _to_phases(tile: tl.tensor) -> tl.tuple:
    even, odd = tl.split(tl.reshape(tile, [tile.shape[0], tile.shape[1] // RUN, 2, 2, 2]))
    p04, p26 = tl.split(even)
    p15, p37 = tl.split(odd)
    p0, p4 = tl.split(p04)
    p1, p5 = tl.split(p15)
    p2, p6 = tl.split(p26)
    p3, p7 = tl.split(p37)
    return p0, p1, p2, p3, p4, p5, p6, p7


@triton.jit
def _from_phases(p: tl.tuple, FIRST: tl.constexpr) -> tl.tensor:
    even = tl.join(tl.join(p[FIRST], p[FIRST + 4]), tl.join(p[FIRST + 2], p[FIRST + 6]))
    odd = tl.join(tl.join(p[FIRST + 1], p[FIRST + 5]), tl.join(p[FIRST + 3], p[FIRST + 7]))
    return tl.reshape(tl.join(even, odd), [even.shape[0], even.shape[1] * RUN])
