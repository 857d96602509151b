"""`paged_decode`: check the arguments, choose tiles and splits from shapes alone, and launch."""

import functools
from typing import Literal, NamedTuple, overload

import torch
from torch import Tensor

from kcli.kernels.common.arguments import FLOAT_DTYPES, INDEX_DTYPES, check_tensor, check_writable
from kcli.kernels.common.launch import (
    COMPILER_OPTIONS,
    ceil_div,
    launch_guard,
    next_power_of_2,
    processor_count,
)
from kcli.kernels.decode.attend import attend_split_kernel
from kcli.kernels.decode.reduce import reduce_splits_kernel

MAX_HEAD_DIM = 256


class Tiles(NamedTuple):
    heads: int
    keys: int
    dim: int
    stages: int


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
    decode_into(out, lse, q, k_cache, v_cache, seq_lens, block_tables, scale)
    return out if lse is None else (out, lse)


def decode_into(
    out: Tensor,
    lse: Tensor | None,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    scale: float | None,
) -> None:
    """For arguments that have passed `check_arguments`."""
    with launch_guard("q", q):
        if len(q) > 0:
            scale = q.shape[2] ** -0.5 if scale is None else float(scale)
            _launch(q, k_cache, v_cache, seq_lens, block_tables, scale, out, lse)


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
    heads = min(max(16, next_power_of_2(group)), rows_in_8_kib, 64)
    # Looking up a page takes a stage of its own, so five stages keep two tiles of K and V in flight.
    return Tiles(heads, min(rows_in_8_kib, 128), dim, stages=5 if itemsize == 2 else 3)


def _choose_splits(programs: int, key_tiles: int, processors: int) -> int:
    """Enough for two programs a processor, while each has work to outweigh the second launch."""
    return max(1, min(2 * processors // programs, key_tiles // 2))


def _launch(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    scale: float,
    out: Tensor,
    lse: Tensor | None,
) -> None:
    batch, heads, head_dim = q.shape
    pages, kv_heads, page_size, _ = k_cache.shape
    table_width = block_tables.shape[1]
    group = heads // kv_heads
    tiles = _choose_tiles(group, head_dim, q.element_size())
    head_tiles = ceil_div(group, tiles.heads)
    key_tiles = ceil_div(table_width * page_size, tiles.keys)
    splits = _choose_splits(batch * kv_heads * head_tiles, key_tiles, processor_count(q.device))

    if splits == 1:
        split_out, split_lse, split_strides = out, lse, (0, *out.stride())
    else:
        split_out = q.new_empty((splits, batch, heads, head_dim), dtype=torch.float32)
        split_lse = q.new_empty((splits, heads, batch), dtype=torch.float32)
        split_strides = split_out.stride()

    attend_split_kernel[batch * kv_heads, splits, head_tiles](
        q, k_cache, v_cache, seq_lens, block_tables, split_out, split_lse,
        scale, batch, pages, table_width,
        *q.stride(), *k_cache.stride(), *v_cache.stride(),
        *seq_lens.stride(), *block_tables.stride(), *split_strides,
        KV_HEADS=kv_heads, GROUP=group, HEAD_DIM=head_dim, PAGE_SIZE=page_size,
        BLOCK_HEADS=tiles.heads, BLOCK_KEYS=tiles.keys, BLOCK_DIM=tiles.dim,
        num_stages=tiles.stages, **COMPILER_OPTIONS,
    )  # fmt: skip
    if splits > 1:
        reduce_splits_kernel[(batch * heads,)](
            split_out, split_lse, out, lse, splits, batch, *out.stride(),
            HEADS=heads, HEAD_DIM=head_dim, BLOCK_SPLITS=32, BLOCK_DIM=tiles.dim, **COMPILER_OPTIONS,
        )  # fmt: skip
