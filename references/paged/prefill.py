"""Attention of a packed mix of prompts, chunks and single tokens over a paged KV cache."""

import torch
from torch import Tensor

from kcli.references.paged.decode import attend

_MAX_SCORES = 1 << 26  # at once; a long prompt goes in blocks of queries


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    *,
    causal: bool = True,
    scale: float | None = None,
    window_left: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    key_mask: Tensor | None = None,
    first_keys: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """q [tokens, H, D] and caches [pages, Hkv, S, D] give out [tokens, H, V's D] and lse [H, tokens]."""
    if not causal and (window_left is not None or alibi_slopes is not None):
        raise ValueError("window_left and alibi_slopes cannot go with causal=False")
    tokens, heads, _ = q.shape
    out = q.new_zeros((tokens, heads, v_cache.shape[3]))
    lse = q.new_full((heads, tokens), -torch.inf, dtype=torch.promote_types(q.dtype, torch.float32))
    starts = cu_seqlens_q.clamp(0, tokens).tolist()
    lengths = seq_lens.tolist() if starts == sorted(starts) else []
    if first_keys is not None:
        keys = block_tables.shape[1] * k_cache.shape[2] if key_mask is None else key_mask.shape[1]
        from_first = torch.arange(keys, device=q.device) >= first_keys[:, None]
        key_mask = from_first if key_mask is None else key_mask & from_first
    for sequence, length in enumerate(lengths):
        start, end = starts[sequence : sequence + 2]
        step = max(1, _MAX_SCORES // (heads * max(length, 1)))
        for first in range(start, end, step):
            rows = torch.arange(first, min(first + step, end), device=q.device)
            positions = length - end + rows if causal else torch.full_like(rows, length - 1)
            pages = max(int(positions[-1]), 0) // k_cache.shape[2] + 1
            block_out, block_lse = attend(
                q[None, rows],
                k_cache,
                v_cache,
                positions[None],
                block_tables[None, sequence, :pages],
                scale=scale,
                window_left=window_left,
                softcap=softcap,
                alibi_slopes=alibi_slopes,
                sinks=sinks,
                k_scale=k_scale,
                v_scale=v_scale,
                key_mask=None if key_mask is None else key_mask[None, sequence],
                return_lse=return_lse,
            )
            out[rows] = block_out[0]
            if block_lse is not None:
                lse[:, rows] = block_lse
    return (out, lse) if return_lse else out
