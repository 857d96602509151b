"""Joining the pieces of a sequence that several workers share, within their launch.

Each leaves its state in the workspace and raises the counter of the sequence's first worker. Whoever comes
last merges all the states, in the workers' order, so the bits do not depend on who that is. Many pieces
would take one program too long: they are joined in teams, and the teams' states are joined in turn.

The workspace is fresh memory, so calls share nothing and need no launch that clears it. A worker opens its
counter as it starts, by writing a 48-bit mark, and no counter is left open when the launch ends. An arrival
that finds no mark tries again: it waits only for an earlier program to start.
"""

import triton
import triton.language as tl

from kcli.kernels.common.numerics import softmax_finish, softmax_step

_MARK = tl.constexpr(-0x0009_C3A5_7E61)  # as fp32 or fp64, a NaN that no arithmetic gives
_COUNT_BITS = tl.constexpr(16)
TEAM = tl.constexpr(16)


def workspace_floats(programs: int, rows: int, dim: int) -> int:
    """A counter and two states a program: only its first and last sequences can be shared."""
    return programs * (4 + 2 * rows * (dim + 1))


@triton.jit
def _program(worker: tl.tensor) -> tl.tensor:
    """The number of the program that differs from this one in its worker alone."""
    return (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * tl.num_programs(1) + worker


@triton.jit
def _counter(workspace_ptr: tl.tensor, worker: tl.tensor) -> tl.tensor:
    return workspace_ptr.to(tl.pointer_type(tl.int64)) + _program(worker)


@triton.jit
def open_counter(workspace_ptr: tl.tensor, worker: tl.tensor) -> None:
    tl.atomic_xchg(_counter(workspace_ptr, worker), _MARK << _COUNT_BITS, sem="relaxed")


@triton.jit
def close_counter(workspace_ptr: tl.tensor, worker: tl.tensor) -> None:
    tl.atomic_xchg(_counter(workspace_ptr, worker), 0, sem="relaxed")


@triton.jit
def arrive(workspace_ptr: tl.tensor, worker: tl.tensor) -> tl.tensor:
    """Raise that worker's counter, and return how many have now done so."""
    tl.debug_barrier()  # one thread announces what all have written
    before = tl.atomic_add(_counter(workspace_ptr, worker), 1, sem="acq_rel")
    while before >> _COUNT_BITS != _MARK:
        before = tl.atomic_add(_counter(workspace_ptr, worker), 1, sem="acq_rel")
    return (before - (_MARK << _COUNT_BITS)).to(tl.int32) + 1


@triton.jit
def team_of(piece: tl.tensor, pieces: tl.tensor, SIZES: tl.constexpr) -> tl.tuple:
    """This piece's team's first piece and size, and the number of teams. The last one takes the rest."""
    MOST_PIECES: tl.constexpr = max(2 * TEAM, 4 * SIZES.pieces)
    teams = tl.where(pieces > MOST_PIECES, pieces // TEAM, 1)
    team = tl.minimum(piece // TEAM, teams - 1)
    return team * TEAM, tl.where(team < teams - 1, TEAM, pieces - team * TEAM), teams


@triton.jit
def _slots(
    workspace_ptr: tl.tensor, first_worker: tl.tensor, piece: tl.tensor, SIZES: tl.constexpr
) -> tl.tuple:
    """Where a piece's output [ROWS, DIM] and log-sum-exp [ROWS] lie. The first takes its worker's second."""
    ROWS: tl.constexpr = SIZES.state_rows
    DIM: tl.constexpr = SIZES.dim
    programs = (tl.num_programs(0) * tl.num_programs(1) * tl.num_programs(2)).to(tl.int64)
    base, slot = 2 * _program(first_worker).to(tl.int64), tl.maximum(2 * piece, 1)
    outputs_ptr = workspace_ptr.to(tl.pointer_type(tl.float32)) + 4 * programs
    lses_ptr = outputs_ptr + 2 * programs * (ROWS * DIM)
    return outputs_ptr + base * (ROWS * DIM) + slot * (ROWS * DIM), lses_ptr + base * ROWS + slot * ROWS


@triton.jit
def leave(
    workspace_ptr: tl.tensor, first_worker: tl.tensor, piece: tl.tensor, state: tl.tuple, rows: tl.tensor,
    dims: tl.tensor, SIZES: tl.constexpr,
) -> None:  # fmt: skip
    """Store an online softmax that is laid out in these rows and channels."""
    acc, row_max, row_sum = state
    normaliser, lse = softmax_finish(row_max, row_sum, BASE_2=True)
    output_ptr, lse_ptr = _slots(workspace_ptr, first_worker, piece, SIZES)
    kept = rows < SIZES.state_rows
    tl.store(output_ptr + rows[:, None] * SIZES.dim + dims, acc * normaliser[:, None], mask=kept[:, None])
    tl.store(lse_ptr + rows, lse, mask=kept)


@triton.jit
def join(
    workspace_ptr: tl.tensor, first_worker: tl.tensor, first_piece: tl.tensor, count: tl.tensor,
    step: tl.tensor, SIZES: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """`count` pieces, `step` apart, as one online softmax; and its rows [n] and channels [n, m]."""
    ROWS: tl.constexpr = SIZES.state_rows
    DIM: tl.constexpr = SIZES.dim
    # A thread takes a few vectors of one row from every piece, and so needs no other thread's numbers.
    THREADS_A_ROW: tl.constexpr = min(DIM, max(SIZES.threads // ROWS, 1))
    VECTOR: tl.constexpr = min(4, DIM // THREADS_A_ROW)
    THREADS: tl.constexpr = ROWS * THREADS_A_ROW
    VECTORS: tl.constexpr = DIM // THREADS_A_ROW // VECTOR  # of one thread, in one piece
    PIECES: tl.constexpr = SIZES.pieces

    # Pieces and vectors are stacked on the threads' axis. Given axes of their own, Triton 3.7 and later would
    # spread them over the threads, and sum with shuffles.
    stacked = tl.arange(0, PIECES * VECTORS * THREADS)[:, None]
    thread, output_piece = stacked % THREADS, stacked // (VECTORS * THREADS)
    vector = stacked // THREADS % VECTORS * THREADS_A_ROW + thread % THREADS_A_ROW
    output_offsets = thread // THREADS_A_ROW * DIM + vector * VECTOR + tl.arange(0, VECTOR)[None, :]
    stacked_lses = tl.arange(0, PIECES * THREADS)
    lse_piece, lse_offsets = stacked_lses // THREADS, stacked_lses % THREADS // THREADS_A_ROW

    row_max = tl.full([THREADS], float("-inf"), tl.float32)
    row_sum = tl.zeros_like(row_max)
    acc = tl.zeros([VECTORS, THREADS, VECTOR], tl.float32)
    for first in tl.range(0, count, PIECES, num_stages=1):
        piece = first_piece + first * step  # in a tuple, the interpreter would leave it a constexpr
        left = count - first
        output_ptr = _slots(workspace_ptr, first_worker, piece + output_piece * step, SIZES)[0]
        lse_ptr = _slots(workspace_ptr, first_worker, piece + lse_piece * step, SIZES)[1]
        outputs = tl.load(output_ptr + output_offsets, output_piece < left, 0.0, cache_modifier=".cg")
        lses = tl.load(lse_ptr + lse_offsets, lse_piece < left, float("-inf"), cache_modifier=".cg")
        lses = tl.trans(lses.reshape(PIECES, THREADS))
        weights, rescale, row_max, row_sum = softmax_step(lses, row_max, row_sum, BASE_2=True)
        weighted = outputs.reshape(PIECES, VECTORS, THREADS, VECTOR) * tl.trans(weights)[:, None, :, None]
        acc = acc * rescale[None, :, None] + tl.sum(weighted, 0)

    threads, channels = tl.arange(0, THREADS), tl.arange(0, VECTORS * VECTOR)[None, :]
    dims = (
        channels // VECTOR * THREADS_A_ROW + threads[:, None] % THREADS_A_ROW
    ) * VECTOR + channels % VECTOR
    dims = tl.max_contiguous(tl.multiple_of(dims.to(tl.int64), (1, VECTOR)), (1, VECTOR))
    acc = acc.permute(1, 0, 2).reshape(THREADS, VECTORS * VECTOR)
    return (acc, row_max, row_sum), threads // THREADS_A_ROW, dims
