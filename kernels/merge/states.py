"""Merging any number of states: the mean of their outputs, weighted by the softmax of their log-sum-exps.

A program owns a few (token, head) rows, and folds tiles of their states into an online softmax.
Every decoder ends here when it has split its keys.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.arguments import FLOAT_DTYPES, check_tensor
from kcli.kernels.common.launch import COMPILER_OPTIONS, ceil_div, launch_guard, next_power_of_2
from kcli.kernels.common.numerics import softmax_finish, softmax_step


@triton.jit
def load_lse(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """−inf for an empty state, which FlashAttention 2 marks with +inf."""
    lse = tl.load(pointers, mask=mask, other=float("-inf"))
    return tl.where(lse == float("inf"), float("-inf"), lse)


@triton.jit
def weighted(output: tl.tensor, weight: tl.tensor, lse: tl.tensor) -> tl.tensor:
    """An empty state's output may be NaN, which its weight of 0 would not cancel."""
    return tl.where(lse == float("-inf"), 0.0, output.to(tl.float32)) * weight


@triton.jit(do_not_specialize=["states", "tokens", "stride_lses_state", "stride_lses_head"])
def merge_states_kernel(
    outputs_ptr: tl.tensor,
    lses_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,  # [H, T], contiguous, or None
    states: tl.tensor,
    tokens: tl.tensor,
    stride_outputs_state: tl.tensor,
    stride_outputs_token: tl.tensor,
    stride_outputs_head: tl.tensor,
    stride_outputs_dim: tl.tensor,
    stride_lses_state: tl.tensor,
    stride_lses_head: tl.tensor,
    stride_lses_token: tl.tensor,
    stride_out_token: tl.tensor,
    stride_out_head: tl.tensor,
    stride_out_dim: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BASE_2: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_STATES: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    token, head = (rows // HEADS)[:, None], (rows % HEADS)[:, None]
    dims = tl.program_id(1).to(tl.int64) * BLOCK_DIM + tl.arange(0, BLOCK_DIM)[None, :]
    mask = (token < tokens) & (dims < HEAD_DIM)
    lses_ptr += head * stride_lses_head + token * stride_lses_token
    outputs_ptr += token * stride_outputs_token + head * stride_outputs_head + dims * stride_outputs_dim

    row_max = tl.full([BLOCK_ROWS], float("-inf"), tl.float32)
    row_sum = tl.zeros([BLOCK_ROWS], tl.float32)
    acc = tl.zeros([BLOCK_ROWS, BLOCK_DIM], tl.float32)
    for first in range(0, states, BLOCK_STATES):
        state = (first + tl.arange(0, BLOCK_STATES)).to(tl.int64)[None, :]
        outputs = tl.load(
            outputs_ptr[:, None, :] + state[:, :, None] * stride_outputs_state,
            mask=mask[:, None, :] & (state < states)[:, :, None],
        )
        lses = load_lse(lses_ptr + state * stride_lses_state, (token < tokens) & (state < states))
        weights, rescale, row_max, row_sum = softmax_step(lses, row_max, row_sum, BASE_2)
        acc = acc * rescale[:, None] + tl.sum(
            weighted(outputs, weights[:, :, None], lses[:, :, None]), axis=1
        )

    normaliser, lse = softmax_finish(row_max[:, None], row_sum[:, None], BASE_2)
    out_ptr += token * stride_out_token + head * stride_out_head + dims * stride_out_dim
    tl.store(out_ptr, acc * normaliser, mask=mask)
    if lse_ptr is not None:
        tl.store(lse_ptr + head * tokens + token, lse, mask=token < tokens)


def merge_states(outputs: Tensor, lses: Tensor, *, base2: bool = False) -> tuple[Tensor, Tensor]:
    """The state of attention over all keys, from n states over disjoint sets of them.

    Args:
        outputs: [n, T, H, D] in fp16, bf16 or fp32, with any strides.
        lses: fp32 [n, H, T], with any strides. ±inf marks an empty state, whose output is ignored.
        base2: the log-sum-exps, given and returned, are in base 2 like FlashInfer's, not natural.

    Returns the output [T, H, D] and the log-sum-exp [H, T]: zeros and −inf where every state is empty.
    """
    check_tensor("outputs", outputs, ("states", "tokens", "heads", "head_dim"), FLOAT_DTYPES)
    states, tokens, heads, head_dim = outputs.shape
    check_tensor("lses", lses, (states, heads, tokens), (torch.float32,), outputs.device)
    out, lse = outputs.new_empty((tokens, heads, head_dim)), lses.new_empty((heads, tokens))
    with launch_guard("outputs", outputs):
        merge_into(out, lse, outputs, lses, base2)
    return out, lse


@functools.cache
def _choose_tiles(states: int, head_dim: int) -> tuple[int, int, int, int]:
    return 1, 32, min(next_power_of_2(head_dim), 256), 4


def merge_into(out: Tensor, lse: Tensor | None, outputs: Tensor, lses: Tensor, base2: bool = False) -> None:
    """For checked arguments, inside a `launch_guard`. `lse` is contiguous, and `out` has any float dtype."""
    states, tokens, heads, head_dim = outputs.shape
    if tokens * heads == 0:
        return
    block_rows, block_states, block_dim, warps = _choose_tiles(states, head_dim)
    merge_states_kernel[ceil_div(tokens * heads, block_rows), max(1, ceil_div(head_dim, block_dim))](
        outputs, lses, out, lse, states, tokens, *outputs.stride(), *lses.stride(), *out.stride(),
        HEADS=heads, HEAD_DIM=head_dim, BASE_2=bool(base2),
        BLOCK_ROWS=block_rows, BLOCK_STATES=block_states, BLOCK_DIM=block_dim,
        num_warps=warps, **COMPILER_OPTIONS,
    )  # fmt: skip
