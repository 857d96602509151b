"""`paged_attention`: the public call, and its operation."""

from typing import Literal, Unpack, overload

import torch
from torch import Tensor

from kcli.kernels.paged.cache import PagedOptions, Scale, check_window, new_output, split_scale
from kcli.kernels.paged.prefill.checks import Options, Tensors
from kcli.kernels.paged.prefill.launch import run
from kcli.kernels.runtime.arguments import FLOAT_DTYPES, check_flag, check_number, check_tensor
from kcli.kernels.runtime.operation import operation


class _Keywords(PagedOptions, total=False):
    causal: bool
    first_keys: Tensor | None


@overload
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[_Keywords],
) -> Tensor: ...
@overload
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    *,
    return_lse: Literal[True],
    **options: Unpack[_Keywords],
) -> tuple[Tensor, Tensor]: ...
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
    k_scale: Scale = None,
    v_scale: Scale = None,
    key_mask: Tensor | None = None,
    first_keys: Tensor | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention of any mix of prompts, chunks and single tokens over a paged KV cache. It has no backward.

    q is [tokens, H, D]. Sequence b owns rows `cu_seqlens_q[b]` to `cu_seqlens_q[b + 1]`, which are its last
    positions in the caches [pages, Hkv, S, D]. Returns q's shape with V's head size, and with `return_lse`
    the LSE [H, tokens]. docs/serving.md describes the arguments.
    """
    if not isinstance(q, Tensor) or q.ndim != 3:
        check_tensor("q", q, ("tokens", "heads", "head_dim"), FLOAT_DTYPES)
    if out is None:
        out = new_output(q, v_cache)
    lse = q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32) if return_lse else None
    k_factor, k_scale = split_scale("k_scale", k_scale)
    v_factor, v_scale = split_scale("v_scale", v_scale)
    _attend_into(
        q,
        k_cache,
        v_cache,
        cu_seqlens_q,
        seq_lens,
        block_tables,
        out,
        lse,
        alibi_slopes,
        sinks,
        k_scale,
        v_scale,
        key_mask,
        first_keys,
        causal=check_flag("causal", causal),
        scale=None if scale is None else float(scale),
        window_left=None if window_left is None else check_window(window_left),
        softcap=None if softcap is None else check_number("softcap", softcap),
        k_factor=k_factor,
        v_factor=v_factor,
        batch_invariant=check_flag("batch_invariant", batch_invariant),
    )
    return out if lse is None else (out, lse)


@operation("paged_attention", "out", "lse")
def _attend_into(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    out: Tensor,
    lse: Tensor | None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    key_mask: Tensor | None = None,
    first_keys: Tensor | None = None,
    causal: bool = True,
    scale: float | None = None,
    window_left: int | None = None,
    softcap: float | None = None,
    k_factor: float | None = None,
    v_factor: float | None = None,
    batch_invariant: bool = False,
) -> None:
    """`lse` is contiguous. A factor is a cache's scale given as a number."""
    tensors = Tensors(
        q,
        k_cache,
        v_cache,
        cu_seqlens_q,
        seq_lens,
        block_tables,
        out,
        lse,
        alibi_slopes,
        sinks,
        k_scale,
        v_scale,
        key_mask,
        first_keys,
    )
    run(tensors, Options(causal, scale, window_left, softcap, k_factor, v_factor, batch_invariant))
