"""`paged_decode`: check the arguments, choose tiles and splits from shapes alone, and launch."""

import functools
from typing import Literal, overload

import torch
from torch import Tensor

from kcli.kernels.common.arguments import FLOAT_DTYPES, INDEX_DTYPES, check_tensor, check_writable
from kcli.kernels.common.launch import ceil_div, launch_guard, next_power_of_2, processor_count
from kcli.kernels.decode.attend import Problem, Tiles, attend
from kcli.kernels.merge.states import merge_into

MAX_HEAD_DIM = 256


@overload
def paged_decode(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, seq_lens: Tensor, block_tables: Tensor, *,
    scale: float | None = None, return_lse: Literal[False] = False, out: Tensor | None = None,
) -> Tensor: ...  # fmt: skip
@overload
def paged_decode(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, seq_lens: Tensor, block_tables: Tensor, *,
    scale: float | None = None, return_lse: Literal[True], out: Tensor | None = None,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def paged_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    *,
    scale: float | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention of one new token a sequence over a paged KV cache. Every tensor may have any strides.

    Args:
        q: [B, H, D] in fp16, bf16 or fp32.
        k_cache, v_cache: [pages, Hkv, S, D] in q's dtype. Head h uses KV head h // (H / Hkv).
        seq_lens: [B], int32 or int64, counting the new token, which is already in the cache.
        block_tables: [B, width], int32 or int64. Token j is in page `block_tables[b, j // S]`, slot `j % S`.
            Tokens beyond the table, or on a page outside the cache, are invisible and never read.
        scale: multiplies q·k; 1/√D by default.
        return_lse: also return the log-sum-exp of the scores, fp32 [H, B], in natural log.
        out: [B, H, D] in q's dtype, filled and returned.

    A sequence with no visible token gives zeros and −inf. There is no backward pass.
    """
    check_arguments(q, k_cache, v_cache, seq_lens, block_tables, out)
    batch, heads, _ = q.shape
    if out is None:
        out = q.new_empty(q.shape)
    lse = q.new_empty((heads, batch), dtype=torch.float32) if return_lse else None
    decode_into(out, lse, Problem(q, k_cache, v_cache, seq_lens, block_tables, scale))
    return out if lse is None else (out, lse)


def decode_into(out: Tensor, lse: Tensor | None, problem: Problem) -> None:
    """`out` may be fp32 whatever q's dtype, and `lse` is contiguous."""
    with launch_guard("q", problem.q):
        if problem.q.shape[0] == 0:
            return
        tiles, splits = plan(problem)
        if splits == 1:
            attend(problem, tiles, out, lse)
        else:
            outputs, lses = empty_states(splits, problem.q)
            attend(problem, tiles, outputs, lses)
            merge_into(out, lse, outputs, lses)


def empty_states(count: int, q: Tensor) -> tuple[Tensor, Tensor]:
    """In fp32, so that a result is rounded once."""
    batch, heads, head_dim = q.shape
    outputs = q.new_empty((count, batch, heads, head_dim), dtype=torch.float32)
    return outputs, outputs.new_empty((count, heads, batch))


def check_arguments(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, seq_lens: Tensor, block_tables: Tensor, out: Tensor | None
) -> None:
    check_tensor("q", q, ("batch", "heads", "head_dim"), FLOAT_DTYPES)
    batch, heads, head_dim = q.shape
    dtype, device = (q.dtype,), q.device
    check_tensor("k_cache", k_cache, ("pages", "kv_heads", "page_size", head_dim), dtype, device)
    check_tensor("v_cache", v_cache, k_cache.shape, dtype, device)
    check_tensor("seq_lens", seq_lens, (batch,), INDEX_DTYPES, device)
    check_tensor("block_tables", block_tables, (batch, "width"), INDEX_DTYPES, device)
    _, kv_heads, page_size, _ = k_cache.shape
    if not 0 < kv_heads <= heads or heads % kv_heads:
        raise ValueError(f"k_cache has {kv_heads} heads, which does not divide q's {heads}")
    if not 0 < head_dim <= MAX_HEAD_DIM:
        raise ValueError(f"q has head size {head_dim}, but it must be from 1 to {MAX_HEAD_DIM}")
    if page_size == 0:
        raise ValueError("k_cache has pages of 0 tokens, but they must hold at least 1")
    if out is not None:
        check_tensor("out", out, q.shape, dtype, device)
        check_writable("out", out)


@functools.cache
def _choose_tiles(group: int, head_dim: int, itemsize: int) -> Tiles:
    dim = max(16, next_power_of_2(head_dim))  # 16 is a tensor-core product's least side
    rows_in_8_kib = max(16, 8192 // (dim * itemsize))
    rows = min(max(16, next_power_of_2(group)), rows_in_8_kib, 64)
    # Looking up a page takes a stage of its own, so five stages keep two tiles of K and V in flight.
    return Tiles(rows, min(rows_in_8_kib, 128), dim, warps=4, stages=5 if itemsize == 2 else 3)


def plan(problem: Problem, skipped_keys: int = 0) -> tuple[Tiles, int]:
    """The tiles and the number of splits for each sequence's own keys."""
    batch, heads, head_dim = problem.q.shape
    _, kv_heads, page_size, _ = problem.k_cache.shape
    group = heads // kv_heads
    tiles = _choose_tiles(group, head_dim, problem.q.element_size())
    programs = batch * kv_heads * ceil_div(group, tiles.rows)
    key_tiles = ceil_div(problem.block_tables.shape[1] * page_size - skipped_keys, tiles.keys)
    # Enough for two programs a processor, while each has work to outweigh the second launch.
    return tiles, max(1, min(2 * processor_count(problem.q.device) // programs, key_tiles // 2))
