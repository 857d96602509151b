"""Scattering new keys and values into a paged cache. A CTA owns one token, in a block of KV heads."""

import functools
from collections.abc import Hashable
from typing import Annotated, NamedTuple, cast

import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.dependent_launch import pdl_wait
from kcli.kernels.common.fp8 import FP8_FORMATS, load_divisor, to_fp8
from kcli.kernels.paged.cache import (
    CacheStrides,
    TokenStrides,
    check_caches,
    check_new_tokens,
    check_scale,
    check_tables,
    token_count,
    token_strides,
)
from kcli.kernels.paged.gather import in_cache
from kcli.kernels.runtime.arguments import FLOAT_DTYPES, INDEX_DTYPES, check_tensor, check_writable
from kcli.kernels.runtime.compat import as_mask
from kcli.kernels.runtime.config import Warps, configured, powers_of_2
from kcli.kernels.runtime.device import rounds_to_fp8
from kcli.kernels.runtime.integers import ceil_div, next_power_of_2
from kcli.kernels.runtime.launch import (
    Launch,
    cache_by_layout,
    compiler_options,
    layouts_of,
    packed_layouts_of,
    pdl_options,
)


class ScatterConfig(NamedTuple):
    block_heads: Annotated[int, powers_of_2(1, 1024)]
    num_warps: Warps = 4


def scatter_config(kv_heads: int, block_dim: int) -> ScatterConfig:
    return ScatterConfig(block_heads=min(next_power_of_2(kv_heads), ceil_div(1024, block_dim)))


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


@triton.jit(do_not_specialize=["rows", "tokens", "pages", "capacity", "stride_table_batch"])
def scatter_kernel(
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    k_cache_ptr: tl.tensor,
    v_cache_ptr: tl.tensor,
    places_ptr: tl.tensor,  # the sequences' lengths, or without a table each token's slot
    table_ptr: tl.tensor,
    k_scale_ptr: tl.tensor,  # or None
    v_scale_ptr: tl.tensor,
    rows: tl.tensor,  # all new tokens; the grid may be larger
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    tokens: tl.tensor,
    pages: tl.tensor,
    capacity: tl.tensor,
    k_strides: TokenStrides,
    v_strides: TokenStrides,
    k_cache_strides: CacheStrides,
    v_cache_strides: CacheStrides,
    stride_places: tl.tensor,
    stride_table_batch: tl.tensor,
    stride_table_page: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    V_HEAD_DIM: tl.constexpr,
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
    exists = tl.program_id(0) < rows
    mask = (heads < KV_HEADS) & as_mask(exists)
    in_k, in_v = dims < HEAD_DIM, dims < V_HEAD_DIM

    pdl_wait(PDL)
    k = tl.load(k_ptr + _offsets(sequence, token, heads, dims, k_strides), mask=mask & in_k)
    v = tl.load(v_ptr + _offsets(sequence, token, heads, dims, v_strides), mask=mask & in_v)
    position = tl.load(places_ptr + sequence * stride_places, mask=exists, other=0).to(tl.int64)
    if table_ptr is None:
        page = tl.where(position < 0, -1, position // PAGE_SIZE)
    else:
        position += token - tokens
        table_ptr += sequence * stride_table_batch + position // PAGE_SIZE * stride_table_page
        page = tl.load(table_ptr, mask=(position >= 0) & (position < capacity), other=-1).to(tl.int64)
    if FP8 is not None:
        k = to_fp8(_unscale(k, k_scale, k_scale_ptr), FP8, ROUNDS_TO_FP8)
        v = to_fp8(_unscale(v, v_scale, v_scale_ptr), FP8, ROUNDS_TO_FP8)
    mask &= as_mask(in_cache(page, pages))
    slot = position % PAGE_SIZE
    tl.store(k_cache_ptr + _cache_offsets(page, heads, slot, dims, k_cache_strides), k, mask=mask & in_k)
    tl.store(v_cache_ptr + _cache_offsets(page, heads, slot, dims, v_cache_strides), v, mask=mask & in_v)


class Tensors(NamedTuple):
    """In the kernel's order."""

    k: Tensor
    v: Tensor
    k_cache: Tensor
    v_cache: Tensor
    places: Tensor  # seq_lens, or slots
    block_tables: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None


class Options(NamedTuple):
    k_factor: float | None
    v_factor: float | None
    rows: int  # of the grid


@cache_by_layout
def prepare_append(tensors: Tensors, options: Options) -> Launch:
    check_new_tokens("k", tensors.k)
    _check(tensors, options)
    check_tables(len(tensors.k), tensors.places, cast(Tensor, tensors.block_tables), tensors.k.device)
    return _launch(tensors, options)


def _layouts_of_any_length(tensors: Tensors) -> list[Hashable]:
    k, v, k_cache, v_cache, slots, _, *scales = tensors
    return [*layouts_of((k_cache, v_cache, *scales)), *packed_layouts_of((k, v, slots))]


@functools.partial(cache_by_layout, layouts=_layouts_of_any_length)
def prepare_write(tensors: Tensors, options: Options) -> Launch:
    """It serves any number of tokens up to the grid's, so the caller compares their numbers."""
    check_write(tensors, options)
    return _launch(tensors, options)


def check_write(tensors: Tensors, options: Options) -> None:
    check_tensor("k", tensors.k, ("tokens", "heads", "head_dim"), FLOAT_DTYPES)
    _check(tensors, options)
    check_tensor("slots", tensors.places, (len(tensors.k),), INDEX_DTYPES, tensors.k.device)


def _check(tensors: Tensors, options: Options) -> None:
    k, v, k_cache, v_cache = tensors[:4]
    check_caches(k, k_cache, v_cache)
    check_tensor("v", v, (*k.shape[:-1], v_cache.shape[3]), (k.dtype,), k.device)
    if k.shape[-2] != k_cache.shape[1]:
        raise ValueError(f"k has {k.shape[-2]} heads, but k_cache has {k_cache.shape[1]}")
    check_writable("k_cache", k_cache)
    check_writable("v_cache", v_cache)
    check_scale("k_scale", options.k_factor, tensors.k_scale, k_cache)
    check_scale("v_scale", options.v_factor, tensors.v_scale, v_cache)


def _launch(tensors: Tensors, options: Options) -> Launch:
    k, v, k_cache, v_cache, places, table = tensors[:6]
    pages, kv_heads, page_size, head_dim = k_cache.shape
    block_dim = next_power_of_2(max(head_dim, v_cache.shape[3]))
    problem = {"kv_heads": kv_heads, "block_dim": block_dim, "dtypes": (k.dtype, k_cache.dtype)}
    config = configured(scatter_config(kv_heads, block_dim), k.device, **problem)
    return Launch(
        scatter_kernel,
        (options.rows, ceil_div(kv_heads, config.block_heads)),
        k_scale=options.k_factor or 1.0,
        v_scale=options.v_factor or 1.0,
        tokens=token_count(k),
        pages=pages,
        capacity=0 if table is None else table.shape[1] * page_size,
        k_strides=token_strides(k),
        v_strides=token_strides(v),
        k_cache_strides=CacheStrides(*k_cache.stride()),
        v_cache_strides=CacheStrides(*v_cache.stride()),
        stride_places=places.stride(0),
        stride_table_batch=0 if table is None else table.stride(0),
        stride_table_page=0 if table is None else table.stride(1),
        KV_HEADS=kv_heads,
        HEAD_DIM=head_dim,
        V_HEAD_DIM=v_cache.shape[3],
        PAGE_SIZE=page_size,
        FP8=FP8_FORMATS.get(k_cache.dtype),
        ROUNDS_TO_FP8=rounds_to_fp8(k.device),
        BLOCK_HEADS=config.block_heads,
        BLOCK_DIM=block_dim,
        **compiler_options(config),
        **pdl_options(k.device),
    )
