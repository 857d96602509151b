"""Merging two states in place or into a buffer, as vLLM calls it.

This is an elementwise sum with two weights a row, so it should cost what an addition costs. A CTA issues
all its loads before it uses any. It owns whole rows, so that their LSEs can be merged in place.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.dependent_launch import pdl_wait
from kcli.kernels.common.fp8 import load_divisor, to_fp8
from kcli.kernels.common.softmax import exp, finite_max, softmax_finish
from kcli.kernels.merge.config import pair_config, row_tiles
from kcli.kernels.merge.rows import LseStrides, RowStrides, cta_rows, mark_empty, weighted
from kcli.kernels.runtime.arguments import FLOAT_DTYPES, check_count, check_tensor, check_writable
from kcli.kernels.runtime.device import launch_guard, rounds_to_fp8
from kcli.kernels.runtime.launch import Launch, cache_by_layout, compiler_options, pdl_options
from kcli.kernels.runtime.operation import operation


@triton.jit
def _merge(
    prefix: tl.tensor, prefix_lse: tl.tensor, suffix: tl.tensor, suffix_lse: tl.tensor, scale: tl.tensor
) -> tl.tuple:
    row_max = tl.maximum(prefix_lse, suffix_lse)
    prefix_weight = exp(prefix_lse - finite_max(row_max))
    suffix_weight = exp(suffix_lse - finite_max(row_max))
    normaliser, lse = softmax_finish(row_max, prefix_weight + suffix_weight)
    normaliser /= scale
    merged = weighted(prefix, prefix_weight * normaliser, prefix_lse)
    return merged + weighted(suffix, suffix_weight * normaliser, suffix_lse), lse


@triton.jit(do_not_specialize=["tokens", "prefix_tokens"])
def merge_pair_kernel(
    out_ptr: tl.tensor,
    prefix_ptr: tl.tensor,
    suffix_ptr: tl.tensor,
    out_lse_ptr: tl.tensor,  # or None
    prefix_lse_ptr: tl.tensor,
    suffix_lse_ptr: tl.tensor,
    scale_ptr: tl.tensor,  # None unless the output is fp8
    tokens: tl.tensor,
    prefix_tokens: tl.tensor,
    out_strides: RowStrides,
    prefix_strides: RowStrides,
    suffix_strides: RowStrides,
    out_lse_strides: LseStrides,
    prefix_lse_strides: LseStrides,
    suffix_lse_strides: LseStrides,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    ROUNDS_TO_FP8: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    rows = tl.arange(0, BLOCK_TOKENS * BLOCK_HEADS)[:, None]
    token, head, tile_dims = cta_rows(rows, HEADS, BLOCK_TOKENS, BLOCK_HEADS, BLOCK_DIM, BLOCK_DIM)
    exists = (token < tokens) & (head < HEADS)
    has_prefix = exists & (token < prefix_tokens)
    out_ptr += token * out_strides.token + head * out_strides.head
    prefix_ptr += token * prefix_strides.token + head * prefix_strides.head
    suffix_ptr += token * suffix_strides.token + head * suffix_strides.head
    prefix_lse_ptr += head * prefix_lse_strides.head + token * prefix_lse_strides.token
    suffix_lse_ptr += head * suffix_lse_strides.head + token * suffix_lse_strides.token

    pdl_wait(PDL)
    prefix_lse = tl.load(prefix_lse_ptr, mask=has_prefix, other=float("-inf"))
    suffix_lse = tl.load(suffix_lse_ptr, mask=exists, other=float("-inf"))
    scale = 1.0 if scale_ptr is None else load_divisor(scale_ptr)
    marked_prefix_lse = mark_empty(prefix_lse)
    # Past the cut-off the suffix is copied as it is, even where its log-sum-exp marks it empty.
    marked_suffix_lse = tl.where(has_prefix, mark_empty(suffix_lse), 0.0)
    lse = suffix_lse
    for first in range(0, max(HEAD_DIM, 1), BLOCK_DIM):  # once, unless a row is wider than a tile
        dims = first + tile_dims
        prefix = tl.load(prefix_ptr + dims * prefix_strides.dim, mask=has_prefix & (dims < HEAD_DIM))
        suffix = tl.load(suffix_ptr + dims * suffix_strides.dim, mask=exists & (dims < HEAD_DIM))
        tl.debug_barrier()  # in place, no warp may overwrite what another has yet to read
        merged, lse = _merge(prefix, marked_prefix_lse, suffix, marked_suffix_lse, scale)
        if scale_ptr is not None:
            merged = to_fp8(merged, "e4m3", ROUNDS_TO_FP8)
        tl.store(out_ptr + dims * out_strides.dim, merged, mask=exists & (dims < HEAD_DIM))
    if out_lse_ptr is not None:
        lse = tl.where(has_prefix, lse, suffix_lse)
        tl.store(out_lse_ptr + head * out_lse_strides.head + token * out_lse_strides.token, lse, mask=exists)


def merge_attn_states(
    output: Tensor,
    prefix_output: Tensor,
    prefix_lse: Tensor,
    suffix_output: Tensor,
    suffix_lse: Tensor,
    output_lse: Tensor | None = None,
    prefill_tokens_with_context: int | None = None,
    output_scale: Tensor | None = None,
) -> None:
    """Write the state of attention over a prefix's and a suffix's keys together.

    The outputs are [T, H, D], and the LSEs fp32 [H, T]. `output` and `output_lse` may be either side's.
    docs/serving.md describes the arguments.
    """
    if prefill_tokens_with_context is not None:
        prefill_tokens_with_context = check_count("prefill_tokens_with_context", prefill_tokens_with_context)
    _merge_pair(
        output,
        prefix_output,
        prefix_lse,
        suffix_output,
        suffix_lse,
        output_lse,
        prefill_tokens_with_context,
        output_scale,
    )


class _Tensors(NamedTuple):
    """In the kernel's order."""

    output: Tensor
    prefix_output: Tensor
    suffix_output: Tensor
    output_lse: Tensor | None
    prefix_lse: Tensor
    suffix_lse: Tensor
    output_scale: Tensor | None


@operation("merge_attn_states", "output", "output_lse")
def _merge_pair(
    output: Tensor,
    prefix_output: Tensor,
    prefix_lse: Tensor,
    suffix_output: Tensor,
    suffix_lse: Tensor,
    output_lse: Tensor | None,
    prefix_tokens: int | None,
    output_scale: Tensor | None,
) -> None:
    tensors = _Tensors(output, prefix_output, suffix_output, output_lse, prefix_lse, suffix_lse, output_scale)
    launch = _prepare(tensors, prefix_tokens)
    with launch_guard("prefix_output", prefix_output):
        launch(*tensors)


@cache_by_layout
def _prepare(tensors: _Tensors, prefix_tokens: int | None) -> Launch:
    output, prefix_output, suffix_output, output_lse, prefix_lse, suffix_lse, output_scale = tensors
    check_tensor("prefix_output", prefix_output, ("tokens", "heads", "head_dim"), FLOAT_DTYPES)
    tokens, heads, head_dim = shape = prefix_output.shape
    dtype, device = prefix_output.dtype, prefix_output.device
    into_fp32 = getattr(output, "dtype", None) == torch.float32
    check_tensor("suffix_output", suffix_output, shape, FLOAT_DTYPES if into_fp32 else (dtype,), device)
    check_tensor("prefix_lse", prefix_lse, (heads, tokens), (torch.float32,), device)
    check_tensor("suffix_lse", suffix_lse, (heads, tokens), (torch.float32,), device)
    _check_output(output, output_scale, prefix_output)
    if output_lse is not None:
        check_tensor("output_lse", output_lse, (heads, tokens), (torch.float32,), device)
        check_writable("output_lse", output_lse)

    config = pair_config(prefix_output, suffix_output)
    return Launch(
        merge_pair_kernel,
        (row_tiles(config, tokens, heads),),
        tokens=tokens,
        prefix_tokens=tokens if prefix_tokens is None else min(tokens, prefix_tokens),
        out_strides=RowStrides(*output.stride()),
        prefix_strides=RowStrides(*prefix_output.stride()),
        suffix_strides=RowStrides(*suffix_output.stride()),
        prefix_lse_strides=LseStrides(*prefix_lse.stride()),
        suffix_lse_strides=LseStrides(*suffix_lse.stride()),
        out_lse_strides=None if output_lse is None else LseStrides(*output_lse.stride()),
        HEADS=heads,
        HEAD_DIM=head_dim,
        BLOCK_TOKENS=config.block_tokens,
        BLOCK_HEADS=config.block_heads,
        BLOCK_DIM=config.block_dim,
        ROUNDS_TO_FP8=rounds_to_fp8(device),
        **compiler_options(config),
        **pdl_options(device),
    )


def _check_output(output: Tensor, output_scale: Tensor | None, like: Tensor) -> None:
    dtypes = tuple(dict.fromkeys((like.dtype, torch.float32, torch.float8_e4m3fn)))
    check_tensor("output", output, like.shape, dtypes, like.device)
    check_writable("output", output)
    if output_scale is None:
        if output.dtype == torch.float8_e4m3fn:
            raise ValueError(f"output has dtype {output.dtype}, which needs an output_scale")
        return
    if output.dtype != torch.float8_e4m3fn:
        raise ValueError(f"output has dtype {output.dtype}, but output_scale needs torch.float8_e4m3fn")
    one_element = (1,) * getattr(output_scale, "ndim", 0)
    check_tensor("output_scale", output_scale, one_element, FLOAT_DTYPES, like.device)
