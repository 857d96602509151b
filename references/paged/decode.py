"""Attention of new tokens over a paged KV cache, and writing them into it."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from kcli.references.fp8 import unscaled, usable_scale


def paged_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    *,
    scale: float | None = None,
    window_left: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    key_mask: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """q [B, H, D] or [B, T, H, D] and caches [pages, Hkv, S, D] give out like q, and lse [H, B·T].

    V's head size, and so the output's, may differ from D.
    """
    queries = q if q.ndim == 4 else q[:, None]
    out, lse = attend(
        queries,
        k_cache,
        v_cache,
        _positions(seq_lens, queries.shape[1]),
        block_tables,
        scale=scale,
        window_left=window_left,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        k_scale=k_scale,
        v_scale=v_scale,
        key_mask=key_mask,
        return_lse=return_lse,
    )
    out = out.reshape(*q.shape[:-1], v_cache.shape[3])
    return out if lse is None else (out, lse)


def attend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    positions: Tensor,
    block_tables: Tensor,
    *,
    scale: float | None,
    window_left: int | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
    k_scale: float | Tensor | None,
    v_scale: float | Tensor | None,
    key_mask: Tensor | None,
    return_lse: bool,
) -> tuple[Tensor, Tensor | None]:
    """Each of the queries [B, T, H, D] sees the keys up to its position [B, T]."""
    batch, tokens, heads, head_dim = q.shape
    pages, kv_heads, page_size, _ = k_cache.shape
    group, precise = heads // kv_heads, torch.promote_types(q.dtype, torch.float32)
    if scale is None:
        scale = head_dim**-0.5

    key = torch.arange(block_tables.shape[1] * page_size, device=q.device)
    distance = positions[:, None, None, :, None] - key  # [B, 1, 1, T, N]
    in_cache = (block_tables >= 0) & (block_tables < pages)
    visible = in_cache[:, None, None, None, key // page_size] & (distance >= 0)
    if window_left is not None:
        visible &= distance <= window_left
    if key_mask is not None:
        visible &= pad(key_mask, (0, len(key) - key_mask.shape[1]))[:, None, None, None]
    k = _dequantise(unpage(k_cache, block_tables), k_scale, q.dtype)
    v = _dequantise(unpage(v_cache, block_tables), v_scale, q.dtype)

    rows = q.transpose(1, 2).reshape(batch, kv_heads, group * tokens, head_dim)
    scores = (scale * rows @ k.mT).unflatten(2, (group, tokens))  # [B, Hkv, group, T, N]
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.to(precise).view(kv_heads, group, 1, 1) * distance
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(kv_heads, group, 1, 1).expand(batch, -1, -1, tokens, 1)], -1)
    probs = scores.softmax(-1)[..., : len(key)].masked_fill(~visible, 0)  # an empty row's softmax is NaN
    out = _sum_visible(probs.to(q.dtype), visible, v).flatten(1, 2).transpose(1, 2)
    if not return_lse:
        return out, None
    return out, scores.to(precise).logsumexp(-1).permute(1, 2, 0, 3).reshape(heads, batch * tokens)


def append_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    *,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
) -> None:
    """Write k and v, [B, Hkv, D] or [B, T, Hkv, D], as each sequence's last tokens, if they have a page."""
    k, v = (new if new.ndim == 4 else new[:, None] for new in (k, v))
    pages, _, page_size, _ = k_cache.shape
    position = _positions(seq_lens, k.shape[1])
    sequence, token = ((position >= 0) & (position < block_tables.shape[1] * page_size)).nonzero().T
    page = block_tables[sequence, position[sequence, token] // page_size]
    slots = page.long().clamp(-1, pages) * page_size + position[sequence, token] % page_size
    write_kv(
        k[sequence, token], v[sequence, token], k_cache, v_cache, slots, k_scale=k_scale, v_scale=v_scale
    )


def write_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
) -> None:
    """Write token t of k and v, [tokens, Hkv, D], at `slots[t]` = page · S + slot, if that exists."""
    pages, _, page_size, _ = k_cache.shape
    is_kept = (slots >= 0) & (slots.long() < pages * page_size)
    page, slot = slots[is_kept] // page_size, slots[is_kept] % page_size
    for new, cache, scale in ((k, k_cache, k_scale), (v, v_cache, v_scale)):
        cache[page, :, slot] = _quantise(new[is_kept], scale, cache.dtype)


def _sum_visible(probs: Tensor, visible: Tensor, v: Tensor) -> Tensor:
    """probs · v, as [B, Hkv, group, T, D]. A probability of 0 does not hide a value: 0 · NaN is NaN."""

    def times(values: Tensor) -> Tensor:
        return (probs.flatten(2, 3) @ values).view(*probs.shape[:4], v.shape[3])

    if probs.shape[3] == 1:
        return times(v.masked_fill(~visible[:, :, 0].mT, 0))
    # The new tokens see different keys, so one mask on v cannot serve them all.
    not_finite = ~v.isfinite()
    sees_one = visible.to(v) @ not_finite[:, :, None].to(v) > 0
    return times(v.masked_fill(not_finite, 0)).masked_fill(sees_one, torch.nan)


def _positions(seq_lens: Tensor, tokens: int) -> Tensor:
    """Of the new tokens, [B, T]."""
    return seq_lens[:, None] - tokens + torch.arange(tokens, device=seq_lens.device)


def _dequantise(stored: Tensor, scale: float | Tensor | None, dtype: torch.dtype) -> Tensor:
    if scale is None:
        return stored.to(dtype)
    scale = usable_scale(_as_tensor(scale, stored))
    return (stored.to(torch.promote_types(dtype, torch.float32)) * scale).to(dtype)


def _quantise(real: Tensor, scale: float | Tensor | None, dtype: torch.dtype) -> Tensor:
    if scale is not None:
        real = unscaled(real.to(torch.promote_types(real.dtype, torch.float32)), _as_tensor(scale, real))
    if dtype.itemsize == 1:
        real = real.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return real.to(dtype)


def _as_tensor(scale: float | Tensor, like: Tensor) -> Tensor:
    """On the device, since a GPU divides by a host's number as a product with its reciprocal."""
    if isinstance(scale, Tensor):
        return scale
    return torch.full((), scale, dtype=torch.float64, device=like.device)


def unpage(cache: Tensor, block_tables: Tensor) -> Tensor:
    """[pages, Hkv, S, D] as [B, Hkv, N, D]. A page id outside the cache gives the nearest page."""
    if len(cache) == 0:
        cache = cache.new_zeros((1, *cache.shape[1:]))
    return cache[block_tables.clamp(0, len(cache) - 1)].transpose(1, 2).flatten(2, 3)
