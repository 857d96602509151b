"""Finishing the decoder's rows: at once, or together with the other workers that share the sequence."""

import triton
import triton.language as tl

from kcli.kernels.common.numerics import LN_2, LOG2_E, softmax_finish, softmax_step
from kcli.kernels.paged.combine import TEAM, arrive, close_counter, join, leave, team_of


@triton.jit
def queries_at(rows: tl.tensor, tokens: tl.tensor, SIZES: tl.constexpr) -> tl.tuple:
    """The token and head of these rows of the program's block, and whether they are queries."""
    rows += tl.program_id(0) // SIZES.kv_heads * SIZES.rows
    heads = tl.program_id(0) % SIZES.kv_heads * SIZES.group + rows % SIZES.group
    return rows // SIZES.group, heads.to(tl.int64), rows < tokens * SIZES.group


@triton.jit
def write(
    state: tl.tuple, rows: tl.tensor, dims: tl.tensor, sequence: tl.tensor, results: tl.tuple,
    SIZES: tl.constexpr,
) -> None:  # fmt: skip
    """Finish an online softmax, laid out in these rows and channels, into the output and the log-sum-exp."""
    acc, row_max, row_sum = state
    out_ptr, out_strides, lse_ptr, sinks_ptr, stride_sinks, v_scale, batch, tokens = results
    token, heads, is_query = queries_at(rows, tokens, SIZES)
    if sinks_ptr is not None:
        sinks = tl.load(sinks_ptr + heads * stride_sinks).to(tl.float32) * LOG2_E
        _, rescale, row_max, row_sum = softmax_step(sinks[:, None], row_max, row_sum, BASE_2=True)
        acc *= rescale[:, None]
    normaliser, lse = softmax_finish(row_max, row_sum, BASE_2=True)
    out_ptr += sequence * out_strides[0] + token.to(tl.int64) * out_strides[1] + heads * out_strides[2]
    out = acc * (normaliser * v_scale)[:, None]
    tl.store(out_ptr[:, None] + dims * out_strides[3], out, mask=is_query[:, None] & (dims < SIZES.head_dim))
    if lse_ptr is not None:
        tl.store(lse_ptr + (heads * batch + sequence) * tokens + token, lse * LN_2, mask=is_query)


@triton.jit
def hand_in(
    workspace_ptr: tl.tensor, sharers: tl.tuple, sequence: tl.tensor, results: tl.tuple, SIZES: tl.constexpr
) -> tl.tensor:
    """Announce the piece that this worker left; the last joins all. Returns whether its counter is used."""
    first_worker, last_worker = sharers
    piece = tl.program_id(1) - first_worker
    leader, count, teams = team_of(piece, last_worker - first_worker + 1, SIZES)
    counter_in_use = piece == leader or (piece == 1 and teams > 1)
    counter, step = first_worker + leader, 1
    is_last = arrive(workspace_ptr, counter) == count
    while is_last:
        close_counter(workspace_ptr, counter)
        joined, own_rows, own_dims = join(workspace_ptr, first_worker, leader, count, step, SIZES)
        if teams == 1:
            write(joined, own_rows, own_dims, sequence, results, SIZES)
            is_last = False
        else:  # the team's state replaces its leader's, and the teams meet at the second worker's counter
            tl.debug_barrier()
            leave(workspace_ptr, first_worker, leader, joined, own_rows, own_dims, SIZES)
            counter, leader, count, step, teams = first_worker + 1, 0, teams, TEAM, 1
            is_last = arrive(workspace_ptr, counter) == count
    return counter_in_use
