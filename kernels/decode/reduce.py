"""Combine the splits' partial results.

A program owns one head of one sequence. The whole is the mean of the splits' outputs, weighted by the softmax
of their log-sum-exps.
"""

import triton
import triton.language as tl

from kcli.kernels.common.numerics import softmax_finish, softmax_step


@triton.jit(do_not_specialize=["splits", "batch"])
def reduce_splits_kernel(
    split_out_ptr: tl.tensor,  # [splits, B, H, D], contiguous
    split_lse_ptr: tl.tensor,  # [splits, H, B], contiguous
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,  # [H, B], contiguous, or None
    splits: tl.tensor,
    batch: tl.tensor,
    stride_out_batch: tl.tensor,
    stride_out_head: tl.tensor,
    stride_out_dim: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    sequence = (tl.program_id(0) // HEADS).to(tl.int64)
    head = (tl.program_id(0) % HEADS).to(tl.int64)
    dims = tl.arange(0, BLOCK_DIM).to(tl.int64)

    row_max = tl.full([1], float("-inf"), tl.float32)
    row_sum = tl.zeros([1], tl.float32)
    acc = tl.zeros([BLOCK_DIM], tl.float32)
    for first in range(0, splits, BLOCK_SPLITS):
        split = first + tl.arange(0, BLOCK_SPLITS)
        lse_offsets = (split * HEADS + head) * batch + sequence
        out_offsets = ((split[:, None] * batch + sequence) * HEADS + head) * HEAD_DIM + dims[None, :]
        out_mask = (split < splits)[:, None] & (dims < HEAD_DIM)[None, :]
        split_lse = tl.load(split_lse_ptr + lse_offsets, mask=split < splits, other=float("-inf"))
        split_out = tl.load(split_out_ptr + out_offsets, mask=out_mask, other=0.0)
        weights, rescale, row_max, row_sum = softmax_step(split_lse[None, :], row_max, row_sum)
        acc = acc * rescale + tl.sum(tl.trans(weights) * split_out, axis=0)

    normaliser, lse = softmax_finish(row_max, row_sum)
    out_ptr += sequence * stride_out_batch + head * stride_out_head + dims * stride_out_dim
    tl.store(out_ptr, acc * normaliser, mask=dims < HEAD_DIM)
    if lse_ptr is not None:
        tl.store(lse_ptr + head * batch + sequence + tl.arange(0, 1), lse)
