"""Checking `shared_prefix_decode`'s arguments and preparing its launches, once for each layout."""

from torch import Tensor

from kcli.kernels.paged.cache import (
    CacheStrides,
    cache_problem,
    check_head_dim,
    check_plain_call,
    token_strides,
)
from kcli.kernels.paged.prefix.config import prefix_config, suffix_config
from kcli.kernels.paged.prefix.kernel import prefix_split_kernel
from kcli.kernels.runtime.arguments import check_number
from kcli.kernels.runtime.config import configured, mma_side
from kcli.kernels.runtime.device import sm_count
from kcli.kernels.runtime.integers import ceil_div, next_power_of_2
from kcli.kernels.runtime.launch import Launch, cache_by_layout, compiler_options, pdl_options

MAX_PREFIX_HEAD_DIM = 256


@cache_by_layout
def prepare_prefix(
    tensors: tuple[Tensor, ...], options: tuple[int, float | None]
) -> tuple[list[Launch], int]:
    """The prefix and suffix launches, or none if nothing is shared, and the number of partials they write."""
    q, k_cache, v_cache, seq_lens, block_tables = tensors
    prefix_len, scale = options
    check_plain_call(q, k_cache, v_cache, seq_lens, block_tables)
    (batch, heads, head_dim), (pages, kv_heads, page_size, _) = q.shape, k_cache.shape
    check_head_dim("q", head_dim, MAX_PREFIX_HEAD_DIM)
    group, width = heads // kv_heads, block_tables.shape[1]
    if prefix_len % page_size:
        raise ValueError(f"prefix_len is {prefix_len}, but must be a multiple of the page size, {page_size}")
    if prefix_len > width * page_size:
        raise ValueError(f"prefix_len is {prefix_len}, but block_tables holds {width * page_size} tokens")
    scale = head_dim**-0.5 if scale is None else check_number("scale", scale)
    launches: list[Launch] = []
    partials = 0
    if prefix_len == 0 or batch <= 1:
        return launches, partials

    block_d = mma_side(head_dim)
    problem = {"batch": next_power_of_2(batch), "prefix_len": next_power_of_2(prefix_len)}
    for in_prefix in (True, False):
        sequences, queries = (1, batch * group) if in_prefix else (batch, group)
        keys = prefix_len if in_prefix else width * page_size - prefix_len
        config = (prefix_config if in_prefix else suffix_config)(queries, block_d, q.itemsize)
        config = configured(config, q.device, **problem, **cache_problem(q, v_cache, page_size))
        query_blocks = ceil_div(queries, config.block_m)
        # Enough splits to fill the GPU, while each has two tiles or more.
        ctas = sm_count(q.device) * config.ctas_per_sm
        splits = max(
            1, min(ctas // (sequences * kv_heads * query_blocks), ceil_div(keys, config.block_n) // 2)
        )
        launch = Launch(
            prefix_split_kernel,
            (sequences * kv_heads, splits, query_blocks),
            scale=scale,
            batch=batch,
            pages=pages,
            table_width=width,
            prefix_pages=prefix_len // page_size,
            first_partial=partials,
            q_strides=token_strides(q),
            k_strides=CacheStrides(*k_cache.stride()),
            v_strides=CacheStrides(*v_cache.stride()),
            stride_lens=seq_lens.stride(0),
            stride_table_batch=block_tables.stride(0),
            stride_table_page=block_tables.stride(1),
            KV_HEADS=kv_heads,
            GROUP=group,
            HEAD_DIM=head_dim,
            PAGE_SIZE=page_size,
            IN_PREFIX=in_prefix,
            BLOCK_M=config.block_m,
            BLOCK_N=config.block_n,
            BLOCK_D=block_d,
            **compiler_options(config),
            **pdl_options(q.device),
        )
        launches.append(launch)
        partials += splits
    return launches, partials
