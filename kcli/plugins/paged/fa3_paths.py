"""FlashAttention-3's ways to decode, in vLLM's build. Planning happens in `prepare`, which is not timed."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kcli.api import Inputs, Unsupported, require_one_of
from kcli.plugins.paged.peers import (
    new_tokens,
    planned,
    require_head_dim_up_to,
    require_hopper,
    require_two_levels,
)

_ALIGNMENT = 8  # elements


def _require_case(*tensors: Tensor) -> None:
    q = tensors[0]
    require_hopper(q)
    require_head_dim_up_to(256, q)
    require_one_of("the dtype", q.dtype, (torch.float16, torch.bfloat16))
    if any(
        size % _ALIGNMENT for t in tensors for size in (t.shape[-1], t.storage_offset(), *t.stride()[:-1])
    ):
        raise Unsupported("its rows must be aligned to 16 bytes")


def plan(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    scale: float,
    splits: int = 0,
    causal: bool = True,
    window_left: int | None = None,
    softcap: float | None = None,
) -> Callable[..., Any]:
    """The call for a packed q. With 0 `splits`, it chooses how many."""
    _require_case(q, k_cache, v_cache)
    if k_cache.shape != v_cache.shape:
        require_one_of("the pair of head sizes", (q.shape[2], v_cache.shape[3]), ((192, 128), (64, 512)))
    from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

    (_, heads, head_dim), (_, kv_heads, page_size, _) = q.shape, k_cache.shape
    shared = {
        "max_seqlen_q": int(cu_seqlens_q.diff().max()),
        "max_seqlen_k": max(1, int(seq_lens.max())),
        "cu_seqlens_q": cu_seqlens_q,
        "causal": causal,
        "window_size": (-1, -1) if window_left is None else (window_left, 0),
        "num_splits": splits,
    }
    schedule = get_scheduler_metadata(
        len(seq_lens),
        num_heads_q=heads,
        num_heads_kv=kv_heads,
        headdim=head_dim,
        headdim_v=v_cache.shape[3],
        cache_seqlens=seq_lens,
        qkv_dtype=q.dtype,
        page_size=page_size,
        has_softcap=softcap is not None,
        **shared,
    )
    return functools.partial(
        flash_attn_varlen_func,
        q,
        k_cache.transpose(1, 2),
        v_cache.transpose(1, 2),
        seqused_k=seq_lens,
        block_table=block_tables.clamp_min(0),
        softmax_scale=scale,
        softcap=softcap or 0.0,
        scheduler_metadata=schedule,
        fa_version=3,
        **shared,
    )


def plan_even(q: Tensor, seq_lens: Tensor, **rest: Any) -> Callable[..., Any]:
    """For q [sequences, tokens, heads, D]."""
    starts = seq_lens.new_tensor(range(len(q) + 1)) * q.shape[1]
    return plan(q.flatten(0, 1), cu_seqlens_q=starts, seq_lens=seq_lens, **rest)


def _prepare_decoder(q: Tensor, seq_lens: Tensor, **rest: Any) -> Inputs:
    queries = q.reshape(len(q), new_tokens(q, seq_lens), *q.shape[-2:])
    return {"function": plan_even(queries, seq_lens=seq_lens, **rest)}


def _prepare_cascade(
    q: Tensor, seq_lens: Tensor, block_tables: Tensor, prefix_len: int, **rest: Any
) -> Inputs:
    """One call for the prefix, one for the suffixes, and vLLM's merge."""
    require_two_levels(seq_lens, prefix_len)
    pages = prefix_len // rest["k_cache"].shape[2]
    shared: Inputs = {"seq_lens": seq_lens.new_tensor([prefix_len]), "block_tables": block_tables[:1, :pages]}
    own: Inputs = {"seq_lens": seq_lens - prefix_len, "block_tables": block_tables[:, pages:]}
    prefix = plan_even(q[None], causal=False, **shared, **rest)
    suffixes = plan_even(q[:, None], **own, **rest)
    from vllm._custom_ops import merge_attn_states

    def cascade() -> Tensor:
        out = q.new_empty(q.shape)
        merge_attn_states(out, *prefix(return_softmax_lse=True), *suffixes(return_softmax_lse=True))
        return out

    return {"function": cascade}


SPLITS = {"auto": 0, "unsplit": 1}
DECODERS = {
    path: planned(functools.partial(_prepare_decoder, splits=splits), "vllm", "window_left", "softcap")
    for path, splits in SPLITS.items()
}
CASCADES = {"cascade": planned(_prepare_cascade, "vllm")}
