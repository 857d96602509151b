"""Merging any number of states: the mean of their outputs, weighted by the softmax of their log-sum-exps.

A CTA owns a few (token, head) rows, and folds tiles of their states into an online softmax.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.dependent_launch import pdl_wait
from kcli.kernels.common.softmax import softmax_finish, softmax_step
from kcli.kernels.merge.config import row_tiles, states_config
from kcli.kernels.merge.rows import RowStrides, cta_rows, mark_empty, weighted
from kcli.kernels.runtime.arguments import FLOAT_DTYPES, check_tensor
from kcli.kernels.runtime.device import launch_guard
from kcli.kernels.runtime.integers import ceil_div
from kcli.kernels.runtime.launch import Launch, cache_by_layout, compiler_options, pdl_options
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
    stride_outputs_state: tl.tensor,
    outputs_strides: RowStrides,
    out_strides: RowStrides,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BASE_2: tl.constexpr,
    BLOCK_STATES: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    VECTOR: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    VECTORS: tl.constexpr = BLOCK_TOKENS * BLOCK_HEADS * BLOCK_DIM // VECTOR
    first_dim = tl.program_id(1).to(tl.int64) * BLOCK_DIM
    # The states are stacked on the vectors' axis, which keeps each vector's sum within its thread.
    stacked = tl.arange(0, BLOCK_STATES * VECTORS)[:, None]
    token, head, dims = cta_rows(stacked % VECTORS, HEADS, BLOCK_TOKENS, BLOCK_HEADS, BLOCK_DIM, VECTOR)
    dims += first_dim
    state = stacked // VECTORS
    exists = (token < tokens) & (head < HEADS)
    lses_ptr += head * stride_lses_head + token * stride_lses_token
    outputs_ptr += token * outputs_strides.token + head * outputs_strides.head + dims * outputs_strides.dim
    lses_ptr += state.to(tl.int64) * stride_lses_state
    outputs_ptr += state.to(tl.int64) * stride_outputs_state

    row_max = tl.full([VECTORS], float("-inf"), tl.float32)
    row_sum = tl.zeros_like(row_max)
    acc = tl.zeros([VECTORS, VECTOR], tl.float32)
    pdl_wait(PDL)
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
    token, head, dims = cta_rows(vectors, HEADS, BLOCK_TOKENS, BLOCK_HEADS, BLOCK_DIM, VECTOR)
    dims += first_dim
    exists = (token < tokens) & (head < HEADS)
    out_ptr += token * out_strides.token + head * out_strides.head + dims * out_strides.dim
    tl.store(out_ptr, acc * normaliser, mask=exists & (dims < HEAD_DIM))
    if lse_ptr is not None:
        tl.store(lse_ptr + head * tokens + token, lse, mask=exists)


def merge_states(outputs: Tensor, lses: Tensor, *, base2: bool = False) -> tuple[Tensor, Tensor]:
    """The state of attention over all keys, from n states over disjoint sets of them.

    outputs [n, T, H, D] and fp32 lses [n, H, T] give the output [T, H, D] and the log-sum-exp [H, T].
    docs/serving.md describes the arguments.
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


@cache_by_layout
def _prepare(tensors: tuple[Tensor, Tensor, Tensor], base2: bool) -> Launch:
    outputs, lses, out = tensors
    states, tokens, heads, head_dim = outputs.shape
    check_tensor("lses", lses, (states, heads, tokens), (torch.float32,), outputs.device)
    config = states_config(outputs)
    return Launch(
        merge_states_kernel,
        (row_tiles(config, tokens, heads), max(1, ceil_div(head_dim, config.block_dim))),
        states=states,
        tokens=tokens,
        stride_lses_state=lses.stride(0),
        stride_lses_head=lses.stride(1),
        stride_lses_token=lses.stride(2),
        stride_outputs_state=outputs.stride(0),
        outputs_strides=RowStrides(*outputs.stride()[1:]),
        out_strides=RowStrides(*out.stride()),
        HEADS=heads,
        HEAD_DIM=head_dim,
        BASE_2=base2,
        BLOCK_STATES=config.block_states,
        BLOCK_TOKENS=config.block_tokens,
        BLOCK_HEADS=config.block_heads,
        BLOCK_DIM=config.block_dim,
        VECTOR=min(config.vector, config.block_dim),
        **compiler_options(config),
        **pdl_options(out.device),
    )
