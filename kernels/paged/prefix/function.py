"""`shared_prefix_decode`, as cascade attention.

One sequence's few queries leave the tensor cores idle while its keys stream in. The batch's queries together
fill them, and read the prefix once. A second launch takes each sequence's suffix, and a third merges.
"""

from typing import Literal, overload

import torch
from torch import Tensor

from kcli.kernels.merge.states import merge_into
from kcli.kernels.paged.cache import (
    CacheStrides,
    cache_problem,
    check_head_dim,
    check_plain_call,
    token_strides,
)
from kcli.kernels.paged.decode.function import decode_into
from kcli.kernels.paged.prefix.config import prefix_config, suffix_config
from kcli.kernels.paged.prefix.kernel import prefix_split_kernel
from kcli.kernels.runtime.arguments import check_count, check_number
from kcli.kernels.runtime.config import configured, mma_side
from kcli.kernels.runtime.device import launch_guard, sm_count
from kcli.kernels.runtime.gradients import no_backward, refuse_gradient
from kcli.kernels.runtime.integers import ceil_div, next_power_of_2
from kcli.kernels.runtime.launch import Launch, cache_by_layout, compiler_options, pdl_options
from kcli.kernels.runtime.operation import outside_graphs

MAX_PREFIX_HEAD_DIM = 256


@overload
def shared_prefix_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    prefix_len: int,
    *,
    scale: float | None = None,
    return_lse: Literal[False] = False,
) -> Tensor: ...
@overload
def shared_prefix_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    prefix_len: int,
    *,
    scale: float | None = None,
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...
@outside_graphs
def shared_prefix_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    prefix_len: int,
    *,
    scale: float | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`paged_decode` for sequences that share their first `prefix_len` tokens, a whole number of pages.

    Row 0 of `block_tables` names those pages; the other rows' entries for them are not read. `seq_lens`
    includes the prefix. A shorter sequence, such as a padding row of length 0, sees only that much of it.
    """
    tensors, scale = (q, k_cache, v_cache, seq_lens, block_tables), None if scale is None else float(scale)
    launches, partials = _prepare(tensors, (check_count("prefix_len", prefix_len), scale))
    batch, heads, _ = q.shape
    out = q.new_empty(q.shape)
    lse = q.new_empty((heads, batch), dtype=torch.float32) if return_lse else None
    if launches:
        outputs = q.new_empty((partials, *q.shape), dtype=torch.float32)  # so that a result is rounded once
        lses = outputs.new_empty((partials, heads, batch))
        with launch_guard("q", q):
            for launch in launches:
                launch(*tensors, outputs, lses)
        merge_into(outputs, lses, out, lse)
        refuse_gradient(no_backward("shared_prefix_decode"), tensors, (out, lse))
    else:
        decode_into(*tensors, out, lse, scale=scale)
    return out if lse is None else (out, lse)


@cache_by_layout
def _prepare(tensors: tuple[Tensor, ...], options: tuple[int, float | None]) -> tuple[list[Launch], int]:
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
