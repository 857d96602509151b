"""`paged_decode`: the public call, and its operation."""

from typing import Literal, Unpack, overload

import torch
from torch import Tensor

from kcli.kernels.paged.cache import (
    PagedOptions,
    Scale,
    check_new_tokens,
    check_window,
    new_output,
    split_scale,
    token_count,
)
from kcli.kernels.paged.decode.checks import Options, Tensors
from kcli.kernels.paged.decode.launch import run
from kcli.kernels.runtime.arguments import check_flag, check_number
from kcli.kernels.runtime.operation import operation


@overload
def paged_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[PagedOptions],
) -> Tensor: ...
@overload
def paged_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    *,
    return_lse: Literal[True],
    **options: Unpack[PagedOptions],
) -> tuple[Tensor, Tensor]: ...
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
    k_scale: Scale = None,
    v_scale: Scale = None,
    key_mask: Tensor | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention of each sequence's new tokens over a paged KV cache. There is no backward pass.

    q is [B, H, D], or [B, T, H, D] for T new tokens, which are already in the caches [pages, Hkv, S, D].
    Returns q's shape with V's head size, and with `return_lse` the LSE [H, B·T]. docs/serving.md describes
    the arguments.
    """
    if not isinstance(q, Tensor) or not 3 <= q.ndim <= 4:
        check_new_tokens("q", q)
    if out is None:
        out = new_output(q, v_cache)
    lse = q.new_empty((q.shape[-2], q.shape[0] * token_count(q)), dtype=torch.float32) if return_lse else None
    k_factor, k_scale = split_scale("k_scale", k_scale)
    v_factor, v_scale = split_scale("v_scale", v_scale)
    decode_into(
        q,
        k_cache,
        v_cache,
        seq_lens,
        block_tables,
        out,
        lse,
        alibi_slopes,
        sinks,
        k_scale,
        v_scale,
        key_mask,
        scale=None if scale is None else float(scale),
        window_left=None if window_left is None else check_window(window_left),
        softcap=None if softcap is None else check_number("softcap", softcap),
        k_factor=k_factor,
        v_factor=v_factor,
        batch_invariant=check_flag("batch_invariant", batch_invariant),
    )
    return out if lse is None else (out, lse)


@operation("paged_decode", "out", "lse")
def decode_into(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    out: Tensor,
    lse: Tensor | None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    key_mask: Tensor | None = None,
    scale: float | None = None,
    window_left: int | None = None,
    softcap: float | None = None,
    k_factor: float | None = None,
    v_factor: float | None = None,
    chunked_keys: bool = False,
    fp32_out: bool = False,
    batch_invariant: bool = False,
) -> None:
    """`lse` is contiguous. A factor is a cache's scale given as a number."""
    tensors = Tensors(
        q, k_cache, v_cache, seq_lens, block_tables, out, lse, alibi_slopes, sinks, k_scale, v_scale, key_mask
    )
    v_is_even = isinstance(v_cache, Tensor) and v_cache.data_ptr() % 2 == 0
    shared = scale, window_left, softcap, k_factor, v_factor, batch_invariant
    run(tensors, Options(*shared, chunked_keys, fp32_out, v_is_even))
