"""Writing new keys and values into a paged cache. A CTA owns one token, in a block of KV heads."""

from typing import Annotated, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.dependent_launch import pdl_wait
from kcli.kernels.common.fp8 import FP8_FORMATS, load_divisor, to_fp8
from kcli.kernels.paged.cache import (
    CacheStrides,
    Scale,
    TokenStrides,
    check_caches,
    check_tables,
    check_new_tokens,
    check_scale,
    split_scale,
    token_count,
    token_strides,
)
from kcli.kernels.paged.gather import in_cache
from kcli.kernels.runtime.arguments import check_tensor, check_writable
from kcli.kernels.runtime.compat import as_mask
from kcli.kernels.runtime.config import Warps, heuristic, powers_of_2
from kcli.kernels.runtime.device import launch_guard, rounds_to_fp8
from kcli.kernels.runtime.integers import ceil_div, next_power_of_2
from kcli.kernels.runtime.launch import Launch, cache_by_layout, compiler_options, pdl_options
from kcli.kernels.runtime.operation import operation


class AppendConfig(NamedTuple):
    block_heads: Annotated[int, powers_of_2(1, 1024)]
    num_warps: Warps = 4


@heuristic
def append_config(kv_heads: int, block_dim: int) -> AppendConfig:
    return AppendConfig(block_heads=min(next_power_of_2(kv_heads), ceil_div(1024, block_dim)))


@triton.jit
def _offsets(
    sequence: tl.tensor, token: tl.tensor, heads: tl.tensor, dims: tl.tensor, strides: TokenStrides
) -> tl.tensor:
    return sequence * strides.batch + token * strides.token + heads * strides.head + dims * strides.dim


@triton.jit
def _cache_offsets(
    page: tl.tensor, heads: tl.tensor, slot: tl.tensor, dims: tl.tensor, strides: CacheStrides
) -> tl.tensor:
    return page * strides.page + heads * strides.head + slot * strides.slot + dims * strides.dim


@triton.jit
def _unscale(real: tl.tensor, scale: tl.tensor, scale_ptr: tl.tensor) -> tl.tensor:
    if scale_ptr is not None:
        scale = load_divisor(scale_ptr)
    return tl.div_rn(real.to(tl.float32), scale)


@triton.jit(do_not_specialize=["tokens", "pages", "capacity", "stride_table_batch"])
def append_kernel(
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    k_cache_ptr: tl.tensor,
    v_cache_ptr: tl.tensor,
    lens_ptr: tl.tensor,
    table_ptr: tl.tensor,
    k_scale_ptr: tl.tensor,  # or None
    v_scale_ptr: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    tokens: tl.tensor,
    pages: tl.tensor,
    capacity: tl.tensor,
    k_strides: TokenStrides,
    v_strides: TokenStrides,
    k_cache_strides: CacheStrides,
    v_cache_strides: CacheStrides,
    stride_lens: tl.tensor,
    stride_table_batch: tl.tensor,
    stride_table_page: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    FP8: tl.constexpr,
    ROUNDS_TO_FP8: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    sequence, token = (tl.program_id(0) // tokens).to(tl.int64), (tl.program_id(0) % tokens).to(tl.int64)
    heads = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)).to(tl.int64)[:, None]
    dims = tl.arange(0, BLOCK_DIM).to(tl.int64)[None, :]
    mask = (heads < KV_HEADS) & (dims < HEAD_DIM)

    pdl_wait(PDL)
    k = tl.load(k_ptr + _offsets(sequence, token, heads, dims, k_strides), mask=mask)
    v = tl.load(v_ptr + _offsets(sequence, token, heads, dims, v_strides), mask=mask)
    position = tl.load(lens_ptr + sequence * stride_lens).to(tl.int64) - tokens + token
    table_ptr += sequence * stride_table_batch + position // PAGE_SIZE * stride_table_page
    page = tl.load(table_ptr, mask=(position >= 0) & (position < capacity), other=-1).to(tl.int64)
    if FP8 is not None:
        k = to_fp8(_unscale(k, k_scale, k_scale_ptr), FP8, ROUNDS_TO_FP8)
        v = to_fp8(_unscale(v, v_scale, v_scale_ptr), FP8, ROUNDS_TO_FP8)
    mask &= as_mask(in_cache(page, pages))
    slot = position % PAGE_SIZE
    tl.store(k_cache_ptr + _cache_offsets(page, heads, slot, dims, k_cache_strides), k, mask=mask)
    tl.store(v_cache_ptr + _cache_offsets(page, heads, slot, dims, v_cache_strides), v, mask=mask)


def append_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    *,
    k_scale: Scale = None,
    v_scale: Scale = None,
) -> None:
    """Write each sequence's new keys and values where `paged_decode` will look for them.

    k and v are [B, Hkv, D], or [B, T, Hkv, D] for T new tokens, which `seq_lens` already counts.
    docs/kernels.md describes the arguments.
    """
    k_factor, k_scale = split_scale("k_scale", k_scale)
    v_factor, v_scale = split_scale("v_scale", v_scale)
    _append(
        k,
        v,
        k_cache,
        v_cache,
        seq_lens,
        block_tables,
        k_scale,
        v_scale,
        k_factor=k_factor,
        v_factor=v_factor,
    )


class _Tensors(NamedTuple):
    """In the kernel's order."""

    k: Tensor
    v: Tensor
    k_cache: Tensor
    v_cache: Tensor
    seq_lens: Tensor
    block_tables: Tensor
    k_scale: Tensor | None
    v_scale: Tensor | None


@operation("append_kv", caches=("k_cache", "v_cache"))
def _append(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    k_factor: float | None,
    v_factor: float | None,
) -> None:
    tensors = _Tensors(k, v, k_cache, v_cache, seq_lens, block_tables, k_scale, v_scale)
    launch = _prepare(tensors, (k_factor, v_factor))
    with launch_guard("k", k):
        launch(*tensors)


@cache_by_layout
def _prepare(tensors: _Tensors, factors: tuple[float | None, float | None]) -> Launch:
    k, v, k_cache, v_cache, seq_lens, block_tables, k_scale, v_scale = tensors
    k_factor, v_factor = factors
    check_new_tokens("k", k)
    check_tensor("v", v, k.shape, (k.dtype,), k.device)
    check_caches(k, k_cache, v_cache)
    check_tables(len(k), seq_lens, block_tables, k.device)
    pages, kv_heads, page_size, head_dim = k_cache.shape
    if k.shape[-2] != kv_heads:
        raise ValueError(f"k has {k.shape[-2]} heads, but k_cache has {kv_heads}")
    check_writable("k_cache", k_cache)
    check_writable("v_cache", v_cache)
    check_scale("k_scale", k_factor, k_scale, k_cache)
    check_scale("v_scale", v_factor, v_scale, v_cache)

    tokens, block_dim = token_count(k), next_power_of_2(head_dim)
    config = append_config(kv_heads, block_dim)
    return Launch(
        append_kernel,
        (len(k) * tokens, ceil_div(kv_heads, config.block_heads)),
        k_scale=k_factor or 1.0,
        v_scale=v_factor or 1.0,
        tokens=tokens,
        pages=pages,
        capacity=block_tables.shape[1] * page_size,
        k_strides=token_strides(k),
        v_strides=token_strides(v),
        k_cache_strides=CacheStrides(*k_cache.stride()),
        v_cache_strides=CacheStrides(*v_cache.stride()),
        stride_lens=seq_lens.stride(0),
        stride_table_batch=block_tables.stride(0),
        stride_table_page=block_tables.stride(1),
        KV_HEADS=kv_heads,
        HEAD_DIM=head_dim,
        PAGE_SIZE=page_size,
        FP8=FP8_FORMATS.get(k_cache.dtype),
        ROUNDS_TO_FP8=rounds_to_fp8(k.device),
        BLOCK_HEADS=config.block_heads,
        BLOCK_DIM=block_dim,
        **compiler_options(config),
        **pdl_options(k.device),
    )
