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
from kcli.kernels.runtime.arguments import INDEX_DTYPES, check_number, check_tensor
from kcli.kernels.runtime.config import configured
from kcli.kernels.runtime.device import launch_guard
from kcli.kernels.runtime.integers import ceil_div, next_power_of_2
from kcli.kernels.runtime.launch import compiler_options
from kcli.kernels.runtime.operation import outside_graphs
from kcli.kernels.video.layout import (
    BLOCK,
    BLOCK_TOKENS,
    BlockLayout,
    Strides,
    check_alike,
    cta_head,
    rows_at,
)
from kcli.kernels.video.problem import configured_for
from kcli.kernels.video.sparse.config import AffinityConfig, MeansConfig, RouteConfig


@triton.jit
def block_ids(
    perm_ptr: tl.tensor, head: tl.tensor, block: tl.tensor, video_len: tl.tensor, tokens: tl.tensor
) -> tl.tuple:
    """The tokens in a block, and which of them exist. Past the video, the context keeps its order."""
    positions = block * BLOCK + tl.arange(0, BLOCK)
    ids = tl.where(
        positions < video_len,
        tl.load(perm_ptr + head * video_len + positions, positions < video_len, 0),
        positions,
    )
    return ids, ((ids >= 0) & (ids < tokens))[:, None]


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
) -> None:
    head, block = cta_head(batch_heads)
    ids, exists = block_ids(perm_ptr, head, block, video_len, video_len)
    rows = tl.load(rows_at(x_ptr, strides, heads, head, ids, HEAD_DIM), exists, 0.0)
    means_ptr += (head * (video_len // BLOCK) + block) * HEAD_DIM + tl.arange(0, HEAD_DIM)
    tl.store(means_ptr, tl.sum(rows.to(tl.float32), 0) / BLOCK)


@triton.jit(do_not_specialize=["batch_heads", "blocks"])
def affinity_kernel(
    q_means_ptr: tl.tensor,
    k_means_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    batch_heads: tl.tensor,
    blocks: tl.tensor,
    HEAD_DIM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    head, tile = cta_head(batch_heads)
    tiles = tl.cdiv(blocks, TILE)
    rows = (tile // tiles * TILE + tl.arange(0, TILE))[:, None]
    columns = (tile % tiles * TILE + tl.arange(0, TILE))[None, :]
    products = tl.zeros([TILE, TILE], tl.float32)
    for first in range(0, HEAD_DIM, 32):
        dims = first + tl.arange(0, 32)
        q_means = tl.load(q_means_ptr + (head * blocks + rows) * HEAD_DIM + dims[None, :], rows < blocks, 0.0)
        k_means = tl.load(
            k_means_ptr + (head * blocks + columns) * HEAD_DIM + dims[:, None], columns < blocks, 0.0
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


@outside_graphs
def route_blocks(q: Tensor, k: Tensor, layout: BlockLayout, *, density: float = 0.1) -> Tensor:
    """int32 [batch, heads, B, n]: for each query block its n = max(1, ⌊density·B + ½⌋) key blocks, ascending.

    q and k are [batch, tokens, heads, D], and `layout` is `reblock`'s.
    """
    check_alike(q=q, k=k)
    q_perm, k_perm = check_layout(layout, q)
    check_density(density)
    with launch_guard("q", q):
        return best_blocks(block_means(q, q_perm), block_means(k, k_perm), density)


def check_layout(layout: BlockLayout, q: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the two permutations, contiguous."""
    if not (hasattr(layout, "q_perm") and hasattr(layout, "k_perm")):
        raise TypeError(f"layout is a {type(layout).__name__}, but must be a BlockLayout")
    batch, tokens, heads, _ = q.shape
    check_tensor("layout.q_perm", layout.q_perm, (batch, heads, "video_tokens"), INDEX_DTYPES, q.device)
    check_tensor("layout.k_perm", layout.k_perm, layout.q_perm.shape, INDEX_DTYPES, q.device)
    if not BLOCK_TOKENS <= (video_len := layout.q_perm.shape[2]) <= tokens:
        raise ValueError(
            f"layout orders {video_len} tokens, but must order at least {BLOCK_TOKENS}, "
            f"and at most q's {tokens}"
        )
    return layout.q_perm.contiguous(), layout.k_perm.contiguous()


def check_density(density: float) -> None:
    if not 0 < check_number("density", density) <= 1:
        raise ValueError(f"density is {density}, but must be above 0 and at most 1")


def block_means(x: Tensor, perm: Tensor) -> Tensor:
    """fp32 [batch, heads, B, D]."""
    batch, heads, video_len = perm.shape
    blocks, head_dim = video_len // BLOCK_TOKENS, x.shape[3]
    means = x.new_empty((batch, heads, blocks, head_dim), dtype=torch.float32)
    means_kernel[(batch * heads * blocks,)](
        x,
        perm,
        means,
        strides=Strides(*x.stride()),
        heads=heads,
        batch_heads=batch * heads,
        video_len=video_len,
        HEAD_DIM=head_dim,
        **compiler_options(configured_for(MeansConfig(), x)),
    )
    return means


def best_blocks(q_means: Tensor, k_means: Tensor, density: float) -> Tensor:
    batch, heads, blocks, head_dim = q_means.shape
    affinity = configured(AffinityConfig(), q_means.device, blocks=next_power_of_2(blocks), head_dim=head_dim)
    top_k = configured(RouteConfig(), q_means.device, blocks=next_power_of_2(blocks))
    tile, length = affinity.tile, max(1, math.floor(density * blocks + 0.5))
    tiles = ceil_div(blocks, tile)
    keys = q_means.new_empty((batch, heads, blocks, tiles * tile), dtype=torch.int32)
    affinity_kernel[(batch * heads * tiles * tiles,)](
        q_means,
        k_means,
        keys,
        batch_heads=batch * heads,
        blocks=blocks,
        HEAD_DIM=head_dim,
        TILE=tile,
        **compiler_options(affinity),
    )
    route = keys.new_empty((batch, heads, blocks, length))
    route_kernel[(batch * heads * blocks,)](
        keys, route, width=tiles * tile, length=length, TILE=top_k.tile, **compiler_options(top_k)
    )
    return route
