"""Routing: each query block takes the key blocks whose mean has the largest product with its own.

Three steps: the blocks' means, all their products on the tensor cores, and a top-k in each row.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.numerics import dot
from kcli.kernels.common.top_k import NO_KEY, compact_offsets, radix_key, radix_select, select
from kcli.kernels.runtime.config import configured
from kcli.kernels.runtime.integers import ceil_div, next_power_of_2
from kcli.kernels.runtime.launch import compiler_options
from kcli.kernels.video.layout import (
    BLOCK,
    BLOCK_TOKENS,
    Strides,
    block_d,
    cta_head,
    head_sizes,
    load_rows,
    strides_of,
)
from kcli.kernels.video.problem import configured_for
from kcli.kernels.video.sparse.config import AffinityConfig, MeansConfig, RouteConfig


@triton.jit(do_not_specialize=["heads", "batch_heads", "video_len"])
def means_kernel(
    x_ptr: tl.tensor,
    perm_ptr: tl.tensor,
    means_ptr: tl.tensor,
    strides: Strides,
    heads: tl.tensor,
    batch_heads: tl.tensor,
    video_len: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    head, block = cta_head(batch_heads)
    ids, dims = (
        tl.load(perm_ptr + head * video_len + block * BLOCK + tl.arange(0, BLOCK)),
        tl.arange(0, BLOCK_D),
    )
    rows = load_rows(x_ptr, strides, heads, head, ids, (ids >= 0) & (ids < video_len), dims, HEAD_DIM)
    means_ptr += (head * (video_len // BLOCK) + block) * BLOCK_D + dims
    tl.store(means_ptr, tl.sum(rows.to(tl.float32), 0) / BLOCK)


@triton.jit(do_not_specialize=["batch_heads", "blocks"])
def affinity_kernel(
    q_means_ptr: tl.tensor,
    k_means_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    batch_heads: tl.tensor,
    blocks: tl.tensor,
    BLOCK_D: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    head, tile = cta_head(batch_heads)
    tiles = tl.cdiv(blocks, TILE)
    rows = (tile // tiles * TILE + tl.arange(0, TILE))[:, None]
    columns = (tile % tiles * TILE + tl.arange(0, TILE))[None, :]
    products = tl.zeros([TILE, TILE], tl.float32)
    for first in range(0, BLOCK_D, 32):
        dims = first + tl.arange(0, 32)
        q_means = tl.load(q_means_ptr + (head * blocks + rows) * BLOCK_D + dims[None, :], rows < blocks, 0.0)
        k_means = tl.load(
            k_means_ptr + (head * blocks + columns) * BLOCK_D + dims[:, None], columns < blocks, 0.0
        )
        products = dot(q_means, k_means, products)
    keys = tl.where(columns < blocks, radix_key(-products), NO_KEY)
    tl.store(keys_ptr + (head * blocks + rows) * (tiles * TILE) + columns, keys, rows < blocks)


@triton.jit(do_not_specialize=["length"])
def route_kernel(
    keys_ptr: tl.tensor, route_ptr: tl.tensor, width: tl.tensor, length: tl.tensor, TILE: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    keys_ptr += row * width
    threshold, ties = radix_select(keys_ptr, width, length, TILE)
    taken = tl.zeros([], tl.int32)
    for first in range(0, width, TILE):
        columns = first + tl.arange(0, TILE)
        chosen, ties = select(tl.load(keys_ptr + columns, columns < width, NO_KEY), threshold, ties)
        before, taken = compact_offsets(chosen, taken)
        tl.store(route_ptr + row * length + before, columns, chosen)


def block_means(x: Tensor, perm: Tensor) -> Tensor:
    """fp32 [batch, heads, B, padded D], of a video's tokens."""
    batch, heads, video_len = perm.shape
    blocks = video_len // BLOCK_TOKENS
    means = x.new_empty((batch, heads, blocks, block_d(x)), dtype=torch.float32)
    means_kernel[(batch * heads * blocks,)](
        x,
        perm,
        means,
        strides=strides_of(x, heads),
        heads=heads,
        batch_heads=batch * heads,
        video_len=video_len,
        **head_sizes(x),
        **compiler_options(configured_for(MeansConfig(), x)),
    )
    return means


def route_length(blocks: int, density: float) -> int:
    return max(1, math.floor(density * blocks + 0.5))


def best_blocks(q_means: Tensor, k_means: Tensor, route: Tensor) -> None:
    """Fills `route` [batch, heads, B, n]."""
    batch, heads, blocks, head_dim = q_means.shape
    affinity = configured(AffinityConfig(), q_means.device, blocks=next_power_of_2(blocks), head_dim=head_dim)
    top_k = configured(RouteConfig(), q_means.device, blocks=next_power_of_2(blocks))
    tiles = ceil_div(blocks, affinity.tile)
    keys = q_means.new_empty((batch, heads, blocks, tiles * affinity.tile), dtype=torch.int32)
    affinity_kernel[(batch * heads * tiles * tiles,)](
        q_means,
        k_means,
        keys,
        batch_heads=batch * heads,
        blocks=blocks,
        BLOCK_D=head_dim,
        TILE=affinity.tile,
        **compiler_options(affinity),
    )
    route_kernel[(batch * heads * blocks,)](
        keys, route, width=keys.shape[3], length=route.shape[3], TILE=top_k.tile, **compiler_options(top_k)
    )
