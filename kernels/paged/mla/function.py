"""`mla_decode`: the public call, and its operation."""

from typing import Literal, TypedDict, Unpack, overload

import torch
from torch import Tensor

from kcli.kernels.paged.cache import Scale, check_new_tokens, split_scale, token_count
from kcli.kernels.paged.mla.checks import Options, Tensors, check_latent_dim
from kcli.kernels.paged.mla.launch import run
from kcli.kernels.runtime.arguments import check_count
from kcli.kernels.runtime.operation import operation


class _Keywords(TypedDict, total=False):
    scale: float
    latent_dim: int
    kv_scale: Scale
    out: Tensor | None


@overload
def mla_decode(
    q: Tensor | tuple[Tensor, Tensor],
    kv_cache: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[_Keywords],
) -> Tensor: ...
@overload
def mla_decode(
    q: Tensor | tuple[Tensor, Tensor],
    kv_cache: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    *,
    return_lse: Literal[True],
    **options: Unpack[_Keywords],
) -> tuple[Tensor, Tensor]: ...
def mla_decode(
    q: Tensor | tuple[Tensor, Tensor],
    kv_cache: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    *,
    scale: float | None = None,
    latent_dim: int = 512,
    kv_scale: Scale = None,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Multi-head latent attention of each sequence's new tokens, in its absorbed form. It has no backward.

    All heads share the cache [pages, S, latent + rotary]. A key is a whole row, and its value is the row's
    first `latent_dim` channels. q is [B, H, latent + rotary] or [B, T, H, latent + rotary], or a pair of its
    two parts. `scale` must be given. Returns q's shape with `latent_dim` channels, and with `return_lse` the
    LSE [H, B·T]. docs/serving.md describes the arguments.
    """
    if scale is None:
        raise TypeError(
            "scale is missing. It has no default, since it comes from the model's own head size and rotary "
            "scaling, and not from the cache's width"
        )
    q_rotary = None
    if isinstance(q, tuple | list):
        if len(q) != 2 or q[1] is None:
            raise ValueError("q must be one tensor, or a pair of its latent and rotary parts")
        q, q_rotary = q
    if not isinstance(q, Tensor) or not 3 <= q.ndim <= 4:
        check_new_tokens("q", q)
    latent_dim = check_latent_dim(check_count("latent_dim", latent_dim))
    if out is None:
        out = q.new_empty((*q.shape[:-1], latent_dim))
    lse = q.new_empty((q.shape[-2], q.shape[0] * token_count(q)), dtype=torch.float32) if return_lse else None
    kv_factor, kv_scale = split_scale("kv_scale", kv_scale)
    _decode_into(
        q,
        q_rotary,
        kv_cache,
        seq_lens,
        block_tables,
        out,
        lse,
        kv_scale,
        scale=float(scale),
        latent_dim=latent_dim,
        kv_factor=kv_factor,
    )
    return out if lse is None else (out, lse)


@operation("mla_decode", "out", "lse")
def _decode_into(
    q: Tensor,
    q_rotary: Tensor | None,
    kv_cache: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    out: Tensor,
    lse: Tensor | None,
    kv_scale: Tensor | None,
    scale: float,
    latent_dim: int,
    kv_factor: float | None = None,
) -> None:
    """`lse` is contiguous. The factor is the cache's scale given as a number."""
    tensors = Tensors(q, q_rotary, kv_cache, seq_lens, block_tables, out, lse, kv_scale)
    run(tensors, Options(scale, latent_dim, kv_factor))
