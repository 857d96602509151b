"""Merging any number of states: the mean of their outputs, weighted by the softmax of their log-sum-exps.

A program owns a few (token, head) rows, and folds tiles of their states into an online softmax.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.dependent_launch import early_launch, wait_for_previous
from kcli.kernels.common.numerics import softmax_finish, softmax_step
from kcli.kernels.merge.rows import RowTile, mark_empty, own_rows, streaming_tile, weighted
from kcli.kernels.runtime.arguments import FLOAT_DTYPES, check_tensor
from kcli.kernels.runtime.device import ceil_div, launch_guard, next_power_of_2
from kcli.kernels.runtime.launch import Launch, by_layout
from kcli.kernels.runtime.operation import operation


@triton.jit(do_not_specialize=["states", "tokens", "stride_lses_state", "stride_lses_head"])
def merge_states_kernel(
    outputs_ptr: tl.tensor,
    lses_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,  # [H, T], contiguous, or None
    states: tl.tensor,
    tokens: tl.tensor,
    stride_lses_state: tl.tensor,
    stride_lses_head: tl.tensor,
    stride_lses_token: tl.tensor,
    outputs_strides: tl.tuple,
    out_strides: tl.tuple,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BASE_2: tl.constexpr,
    BLOCK_STATES: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    VECTOR: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    stride_outputs_state, stride_outputs_token, stride_outputs_head, stride_outputs_dim = outputs_strides
    stride_out_token, stride_out_head, stride_out_dim = out_strides
    VECTORS: tl.constexpr = BLOCK_TOKENS * BLOCK_HEADS * BLOCK_DIM // VECTOR
    first_dim = tl.program_id(1).to(tl.int64) * BLOCK_DIM
    # The states are stacked on the vectors' axis, which keeps each vector's sum within its thread.
    stacked = tl.arange(0, BLOCK_STATES * VECTORS)[:, None]
    token, head, dims = own_rows(stacked % VECTORS, HEADS, BLOCK_TOKENS, BLOCK_HEADS, BLOCK_DIM, VECTOR)
    dims += first_dim
    state = stacked // VECTORS
    exists = (token < tokens) & (head < HEADS)
    lses_ptr += head * stride_lses_head + token * stride_lses_token
    outputs_ptr += token * stride_outputs_token + head * stride_outputs_head + dims * stride_outputs_dim
    lses_ptr += state.to(tl.int64) * stride_lses_state
    outputs_ptr += state.to(tl.int64) * stride_outputs_state

    row_max = tl.full([VECTORS], float("-inf"), tl.float32)
    row_sum = tl.zeros_like(row_max)
    acc = tl.zeros([VECTORS, VECTOR], tl.float32)
    wait_for_previous(EARLY)
    for first in range(0, states, BLOCK_STATES):
        present, done = exists & (state < states - first), tl.cast(first, tl.int64)
        outputs = tl.load(outputs_ptr + done * stride_outputs_state, present & (dims < HEAD_DIM))
        lses = mark_empty(tl.load(lses_ptr + done * stride_lses_state, present, float("-inf")))
        outputs, lses = outputs.reshape(BLOCK_STATES, VECTORS, VECTOR), lses.reshape(BLOCK_STATES, VECTORS)
        weights, rescale, row_max, row_sum = softmax_step(tl.trans(lses), row_max, row_sum, BASE_2)
        terms = weighted(outputs, tl.trans(weights)[:, :, None], lses[:, :, None])
        acc = acc * rescale[:, None] + tl.sum(terms, 0)

    normaliser, lse = softmax_finish(row_max[:, None], row_sum[:, None], BASE_2)
    vectors = tl.arange(0, VECTORS)[:, None]
    token, head, dims = own_rows(vectors, HEADS, BLOCK_TOKENS, BLOCK_HEADS, BLOCK_DIM, VECTOR)
    dims += first_dim
    exists = (token < tokens) & (head < HEADS)
    out_ptr += token * stride_out_token + head * stride_out_head + dims * stride_out_dim
    tl.store(out_ptr, acc * normaliser, mask=exists & (dims < HEAD_DIM))
    if lse_ptr is not None:
        tl.store(lse_ptr + head * tokens + token, lse, mask=exists)


def merge_states(outputs: Tensor, lses: Tensor, *, base2: bool = False) -> tuple[Tensor, Tensor]:
    """The state of attention over all keys, from n states over disjoint sets of them.

    Args:
        outputs: [n, T, H, D] in fp16, bf16 or fp32, with any strides.
        lses: fp32 [n, H, T], with any strides. ±inf marks an empty state, whose output is ignored.
        base2: the log-sum-exps, given and returned, are in base 2 like FlashInfer's, not natural.

    Returns the output [T, H, D] and the log-sum-exp [H, T]: zeros and −inf where every state is empty.
    """
    check_tensor("outputs", outputs, ("states", "tokens", "heads", "head_dim"), FLOAT_DTYPES)
    _, tokens, heads, head_dim = outputs.shape
    out = outputs.new_empty((tokens, heads, head_dim))
    lse = outputs.new_empty((heads, tokens), dtype=torch.float32)
    merge_into(outputs, lses, out, lse, bool(base2))
    return out, lse


@operation("merge_states", "out", "lse")
def merge_into(outputs: Tensor, lses: Tensor, out: Tensor, lse: Tensor | None, base2: bool = False) -> None:
    """`lse` is contiguous, and `out` has any float dtype."""
    launch = _prepare((outputs, lses, out), base2)
    with launch_guard("outputs", outputs):
        launch(outputs, lses, out, lse)


def _choose_tiles(outputs: Tensor) -> tuple[int, RowTile]:
    """The states that a program loads at once, and its rows."""
    states, tokens, heads, head_dim = outputs.shape
    if states <= 16 or tokens * heads > 512:
        return 2, streaming_tile(heads, head_dim, outputs.element_size())
    # Too few rows to hide the latency of a long loop: cut them finer, and ask for many states at once.
    dim = min(next_power_of_2(head_dim), 32)
    return 32, RowTile(tokens=1, heads=1, dim=dim, vector=dim, warps=1)


@by_layout
def _prepare(outputs: Tensor, lses: Tensor, out: Tensor, base2: bool) -> Launch:
    states, tokens, heads, head_dim = outputs.shape
    check_tensor("lses", lses, (states, heads, tokens), (torch.float32,), outputs.device)
    block_states, tile = _choose_tiles(outputs)
    return Launch(
        merge_states_kernel, (tile.programs(tokens, heads), max(1, ceil_div(head_dim, tile.dim))),
        states=states, tokens=tokens, stride_lses_state=lses.stride(0), stride_lses_head=lses.stride(1),
        stride_lses_token=lses.stride(2), outputs_strides=outputs.stride(), out_strides=out.stride(),
        HEADS=heads, HEAD_DIM=head_dim, BASE_2=base2, BLOCK_STATES=block_states,
        BLOCK_TOKENS=tile.tokens, BLOCK_HEADS=tile.heads, BLOCK_DIM=tile.dim, VECTOR=tile.vector,
        num_warps=tile.warps, **early_launch(out.device),
    )  # fmt: skip
