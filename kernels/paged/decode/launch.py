"""Preparing the decoder's launch, once for each layout."""

from collections.abc import Callable

from torch import Tensor

from kcli.kernels.common.fp8 import FP8_FORMATS
from kcli.kernels.paged.cache import (
    CacheStrides,
    capacity_of,
    compiled_page_size,
    is_contiguous_cache,
    score_scale,
    token_count,
    token_strides,
)
from kcli.kernels.paged.decode.checks import Options, Tensors, check_call
from kcli.kernels.paged.decode.config import decode_config
from kcli.kernels.paged.decode.invariant import decode_as_prefill
from kcli.kernels.paged.decode.kernel import TileStrides, decode_kernel
from kcli.kernels.paged.decode.sizes import Sizes
from kcli.kernels.paged.gather import page_run
from kcli.kernels.paged.scheduler import stream_k_grid
from kcli.kernels.paged.workspace import workspace_allocator
from kcli.kernels.runtime.config import mma_side
from kcli.kernels.runtime.device import has_fp8_cast, launch_guard
from kcli.kernels.runtime.integers import ceil_div, next_power_of_2
from kcli.kernels.runtime.launch import Launch, cache_by_layout, compiler_options, pdl_options


def run(tensors: Tensors, options: Options) -> None:
    launch, new_workspace = _prepare(tensors, options)
    with launch_guard("q", tensors.q):
        if options.batch_invariant:
            decode_as_prefill(tensors, options)
        else:
            launch(*tensors, new_workspace())


@cache_by_layout
def _prepare(tensors: Tensors, options: Options) -> tuple[Launch, Callable[[], Tensor | None]]:
    """The launch, and a function that allocates its workspace."""
    check_call(tensors, options)
    q, k_cache, v_cache, table = tensors.q, tensors.k_cache, tensors.v_cache, tensors.block_tables
    (pages, kv_heads, _, v_head_dim), head_dim = v_cache.shape, q.shape[-1]
    page_size, is_contiguous = compiled_page_size(v_cache, table), is_contiguous_cache(table)
    mask = tensors.key_mask
    tokens, group = token_count(q), q.shape[-2] // kv_heads

    config = decode_config(q, v_cache, page_size, mask is not None)
    sizes = Sizes(
        kv_heads=kv_heads,
        group=group,
        head_dim=head_dim,
        v_head_dim=v_head_dim,
        page_size=page_size,
        block_m=config.block_m,
        partial_rows=min(next_power_of_2(tokens * group), config.block_m),
        block_n=config.block_n,
        block_d=mma_side(head_dim),
        block_dv=mma_side(v_head_dim),
        block_batch=config.block_batch,
        block_splits=config.block_splits,
        page_run=page_run(page_size, config.block_n),
        threads=32 * config.num_warps,
    )
    query_blocks = kv_heads * ceil_div(tokens * group, config.block_m)
    grid = stream_k_grid(query_blocks, config.ctas, len(q), config.block_batch)

    k_strides, v_strides = k_cache.stride(), CacheStrides(*v_cache.stride())
    all_even = options.v_is_even and not any(
        n % 2 for n in (v_strides.page, v_strides.head, v_strides.slot, v_head_dim)
    )
    v_width = 2 if v_cache.itemsize == 1 and all_even and v_strides.dim == 1 and sizes.block_dv >= 32 else 1
    launch = Launch(
        decode_kernel,
        grid,
        scale=score_scale(head_dim, options.scale, options.k_factor),
        v_scale=options.v_factor or 1.0,
        softcap=options.softcap,
        window_left=options.window_left,
        batch=len(q),
        tokens=tokens,
        pages=pages,
        capacity=capacity_of(v_cache, table, mask),
        q_strides=token_strides(q),
        out_strides=token_strides(tensors.out),
        stride_k_page=k_strides[0] if is_contiguous else None,
        stride_v_page=v_strides.page // v_width if is_contiguous else None,
        stride_k_head=k_strides[1],
        stride_v_head=v_strides.head,
        stride_lens=tensors.seq_lens.stride(0),
        stride_table_batch=table.stride(0),
        stride_table_page=table.stride(1),
        stride_slopes=None if tensors.alibi_slopes is None else tensors.alibi_slopes.stride(0),
        stride_sinks=None if tensors.sinks is None else tensors.sinks.stride(0),
        stride_mask_batch=None if mask is None else mask.stride(0),
        stride_mask_key=None if mask is None else mask.stride(1),
        K_STRIDES=TileStrides(
            page=0 if is_contiguous else k_strides[0],
            slot=k_strides[-2],
            dim=k_strides[-1],
            chunk=k_strides[2] if options.chunked_keys else 0,
        ),
        V_STRIDES=TileStrides(
            page=0 if is_contiguous else v_strides.page // v_width,
            slot=v_strides.slot // v_width,
            dim=v_strides.dim,
        ),
        K_CHUNK=k_cache.shape[-1] if options.chunked_keys else sizes.block_d,
        V_WIDTH=v_width,
        SEVERAL_TOKENS=tokens > 1,
        FP8=FP8_FORMATS.get(v_cache.dtype),
        HAS_FP8_CAST=has_fp8_cast(q.device),
        SIZES=sizes,
        **compiler_options(config),
        **pdl_options(q.device),
    )
    return launch, workspace_allocator(grid, sizes.partial_rows, sizes.block_dv, q.device)
