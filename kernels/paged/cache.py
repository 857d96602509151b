"""The paged cache on the host: checks on it, its scales and the new tokens, and their strides."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kcli.kernels.common.fp8 import FP8_FORMATS
from kcli.kernels.runtime.arguments import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_divisor,
    check_number,
    check_tensor,
)

Scale = float | Tensor | None

MAX_HEAD_DIM = 256
CHUNK_BYTES = 16  # of channels, in ColossalAI's chunked K cache


class TokenStrides(NamedTuple):
    batch: int
    token: int
    head: int
    dim: int


class CacheStrides(NamedTuple):
    page: int
    head: int
    slot: int
    dim: int


def check_new_tokens(name: str, tensor: Tensor) -> None:
    several = getattr(tensor, "ndim", 0) > 3
    axes = ("batch", "tokens", "heads", "head_dim") if several else ("batch", "heads", "head_dim")
    check_tensor(name, tensor, axes, FLOAT_DTYPES)


def token_count(tensor: Tensor) -> int:
    return tensor.shape[1] if tensor.ndim == 4 else 1


def token_strides(tensor: Tensor) -> TokenStrides:
    """Of [B, T, H, D], also where T is left out."""
    strides = tensor.stride()
    return TokenStrides(*strides) if tensor.ndim == 4 else TokenStrides(strides[0], 0, *strides[1:])


def check_cache(
    new: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    fp8_dtypes: Sequence[torch.dtype] = tuple(FP8_FORMATS),
    chunked_keys: bool = False,
) -> None:
    """`new` is the new tokens' queries or keys, already checked."""
    batch, head_dim, device, dtypes = new.shape[0], new.shape[-1], new.device, (new.dtype, *fp8_dtypes)
    shape = ("pages", "kv_heads", "page_size", head_dim)
    if chunked_keys:
        check_tensor("v_cache", v_cache, shape, dtypes, device)
        chunk = CHUNK_BYTES // v_cache.itemsize
        if head_dim % chunk:
            raise ValueError(
                f"the head size is {head_dim}, but a chunked k_cache needs a multiple of {chunk}"
            )
        chunked = (*v_cache.shape[:2], head_dim // chunk, v_cache.shape[2], chunk)
        check_tensor("k_cache", k_cache, chunked, (v_cache.dtype,), device)
    else:
        check_tensor("k_cache", k_cache, shape, dtypes, device)
        check_tensor("v_cache", v_cache, k_cache.shape, (k_cache.dtype,), device)
    check_tensor("seq_lens", seq_lens, (batch,), INDEX_DTYPES, device)
    check_tensor("block_tables", block_tables, (batch, "width"), INDEX_DTYPES, device)
    if v_cache.shape[2] == 0:
        raise ValueError("k_cache has pages of 0 tokens, but they must hold at least 1")


def check_heads(q: Tensor, v_cache: Tensor) -> None:
    (heads, head_dim), kv_heads = q.shape[-2:], v_cache.shape[1]
    if not 0 < kv_heads <= heads or heads % kv_heads:
        raise ValueError(f"k_cache has {kv_heads} heads, which does not divide q's {heads}")
    if not 0 < head_dim <= MAX_HEAD_DIM:
        raise ValueError(f"q has head size {head_dim}, but it must be from 1 to {MAX_HEAD_DIM}")


def check_plain_call(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, seq_lens: Tensor, block_tables: Tensor
) -> None:
    """One new token a sequence, and caches in q's dtype."""
    check_tensor("q", q, ("batch", "heads", "head_dim"), FLOAT_DTYPES)
    check_cache(q, k_cache, v_cache, seq_lens, block_tables, fp8_dtypes=())
    check_heads(q, v_cache)


def split_scale(name: str, scale: Scale) -> tuple[float | None, Tensor | None]:
    """A cache's scale as (number, None) or (None, tensor). A registered operation takes no union."""
    if scale is None or isinstance(scale, Tensor):
        return None, scale
    return check_number(name, scale), None


def check_scale(name: str, number: float | None, tensor: Tensor | None, cache: Tensor) -> None:
    if (number is not None or tensor is not None) and cache.dtype not in FP8_FORMATS:
        raise ValueError(f"{name} is for an fp8 cache, but the cache has dtype {cache.dtype}")
    if number is not None:
        check_divisor(name, number)
    if tensor is not None:
        check_tensor(name, tensor, (1,) * tensor.ndim, FLOAT_DTYPES, cache.device)
