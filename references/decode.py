"""Attention of one new token a sequence over a paged KV cache."""

import torch
from torch import Tensor


def paged_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    *,
    scale: float | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """q [B, H, D] and caches [pages, Hkv, S, D] give out [B, H, D] and, if asked, lse [H, B]."""
    batch, heads, head_dim = q.shape
    pages, kv_heads, page_size, _ = k_cache.shape
    if scale is None:
        scale = head_dim**-0.5

    position = torch.arange(block_tables.shape[1] * page_size, device=q.device)
    in_cache = (block_tables >= 0) & (block_tables < pages)
    visible = in_cache[:, position // page_size] & (position < seq_lens[:, None])  # [B, N]
    k = unpage(k_cache, block_tables)
    v = unpage(v_cache, block_tables).masked_fill(~visible[:, None, :, None], 0)  # 0 · NaN is NaN

    grouped_q = q.reshape(batch, kv_heads, heads // kv_heads, head_dim)
    scores = (scale * grouped_q @ k.mT).masked_fill(~visible[:, None, None], -torch.inf)
    probs = scores.softmax(-1).masked_fill(~visible[:, None, None], 0)  # an empty row's softmax is NaN
    out = (probs @ v).reshape(q.shape)
    if not return_lse:
        return out
    lse = scores.to(torch.promote_types(q.dtype, torch.float32)).logsumexp(-1)
    return out, lse.reshape(batch, heads).T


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
    """`paged_decode`, with every sequence's first `prefix_len` tokens on the pages that row 0 names."""
    in_prefix = torch.arange(block_tables.shape[1], device=q.device) < prefix_len // k_cache.shape[2]
    block_tables = torch.where(in_prefix, block_tables[:1], block_tables)
    return paged_decode(q, k_cache, v_cache, seq_lens, block_tables, scale=scale, return_lse=return_lse)


def unpage(cache: Tensor, block_tables: Tensor) -> Tensor:
    """[pages, Hkv, S, D] as [B, Hkv, N, D]. A page id outside the cache gives the nearest page."""
    if len(cache) == 0:
        cache = cache.new_zeros((1, *cache.shape[1:]))
    return cache[block_tables.clamp(0, len(cache) - 1)].transpose(1, 2).flatten(2, 3)
