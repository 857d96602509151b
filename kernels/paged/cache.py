"""The paged cache on the host: checks on it, its scales and the new tokens, and their strides."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor

from kcli.kernels.common.fp8 import FP8_FORMATS
from kcli.kernels.paged.scheduler import MAX_LENGTH
from kcli.kernels.runtime.arguments import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_count,
    check_divisor,
    check_number,
    check_tensor,
    check_writable,
)

Scale = float | Tensor | None

MAX_HEAD_DIM = 512
CHUNK_BYTES = 16  # of channels, in ColossalAI's chunked K cache


class PagedOptions(TypedDict, total=False):
    """The keywords that `paged_decode` and `paged_attention` share, but for `return_lse`."""

    scale: float | None
    window_left: int | None
    softcap: float | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    k_scale: Scale
    v_scale: Scale
    key_mask: Tensor | None
    batch_invariant: bool
    out: Tensor | None


class TokenStrides(NamedTuple):
    batch: int
    token: int
    head: int
    dim: int


class PackedStrides(NamedTuple):
    token: int
    head: int
    dim: int


class CacheStrides(NamedTuple):
    page: int
    head: int
    slot: int
    dim: int


def is_contiguous_cache(block_tables: Tensor) -> bool:
    """Whether a page is a whole sequence. Such a cache grows, so its size must not be compiled in."""
    return block_tables.shape[1] == 1


def compiled_page_size(v_cache: Tensor, block_tables: Tensor) -> int:
    """Any size that no key reaches serves a contiguous cache."""
    return int(MAX_LENGTH.value) if is_contiguous_cache(block_tables) else v_cache.shape[2]


def capacity_of(v_cache: Tensor, block_tables: Tensor, key_mask: Tensor | None) -> int:
    """The most keys of a sequence that can be seen."""
    capacity = block_tables.shape[1] * v_cache.shape[2]
    return min(capacity, int(MAX_LENGTH.value), capacity if key_mask is None else key_mask.shape[1])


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


def check_caches(
    new: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    fp8_dtypes: Sequence[torch.dtype] = tuple(FP8_FORMATS),
    chunked_keys: bool = False,
) -> None:
    """`new` is the new tokens' queries or keys, already checked. V may have a head size of its own."""
    head_dim, device, dtypes = new.shape[-1], new.device, (new.dtype, *fp8_dtypes)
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
        check_tensor("v_cache", v_cache, (*k_cache.shape[:3], "v_head_dim"), (k_cache.dtype,), device)
    if v_cache.shape[2] == 0:
        raise ValueError("k_cache has pages of 0 tokens, but they must hold at least 1")


def check_tables(batch: int, seq_lens: Tensor, block_tables: Tensor, device: torch.device) -> None:
    check_tensor("seq_lens", seq_lens, (batch,), INDEX_DTYPES, device)
    check_tensor("block_tables", block_tables, (batch, "width"), INDEX_DTYPES, device)


def check_heads(q: Tensor, v_cache: Tensor) -> None:
    (heads, head_dim), kv_heads = q.shape[-2:], v_cache.shape[1]
    if not 0 < kv_heads <= heads or heads % kv_heads:
        raise ValueError(f"k_cache has {kv_heads} heads, which does not divide q's {heads}")
    check_head_dim("q", head_dim)
    check_head_dim("v_cache", v_cache.shape[3])


def check_head_dim(name: str, head_dim: int, most: int = MAX_HEAD_DIM) -> None:
    if not 0 < head_dim <= most:
        raise ValueError(f"{name} has head size {head_dim}, but it must be from 1 to {most}")


def check_same_head_dim(q: Tensor, v_cache: Tensor) -> None:
    if v_cache.shape[3] != q.shape[-1]:
        raise ValueError(
            f"v_cache has head size {v_cache.shape[3]}, but must have q's {q.shape[-1]}: "
            "only paged_decode and paged_attention take two sizes"
        )


def new_output(q: Tensor, v_cache: Tensor) -> Tensor:
    """q's shape, with V's head size. A `v_cache` that has none is left for the checks to name."""
    if isinstance(v_cache, Tensor) and v_cache.ndim == 4 and v_cache.shape[3] != q.shape[-1]:
        return q.new_empty((*q.shape[:-1], v_cache.shape[3]))
    return torch.empty_like(q, memory_format=torch.contiguous_format)  # which is quicker


def check_output(out: Tensor, q: Tensor, v_head_dim: int, dtype: torch.dtype) -> None:
    check_tensor("out", out, (*q.shape[:-1], v_head_dim), (dtype,), q.device)
    check_writable("out", out)


def check_plain_call(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, seq_lens: Tensor, block_tables: Tensor
) -> None:
    """One new token a sequence, and caches in q's dtype and head size."""
    check_tensor("q", q, ("batch", "heads", "head_dim"), FLOAT_DTYPES)
    check_caches(q, k_cache, v_cache, fp8_dtypes=())
    check_tables(len(q), seq_lens, block_tables, q.device)
    check_heads(q, v_cache)
    check_same_head_dim(q, v_cache)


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


def check_window(window_left: int) -> int:
    if window_left == -1:  # FlashAttention's spelling of no window
        raise ValueError("window_left is -1, but must be at least 0, or None for no window")
    return min(check_count("window_left", window_left), MAX_LENGTH.value - 1)


def check_options(tensors: Any, options: Any) -> None:
    """Those that decoding and prefill share, from either's named tuples."""
    q, v_cache = tensors.q, tensors.v_cache
    check_scale("k_scale", options.k_factor, tensors.k_scale, v_cache)
    check_scale("v_scale", options.v_factor, tensors.v_scale, v_cache)
    for name, given in (("alibi_slopes", tensors.alibi_slopes), ("sinks", tensors.sinks)):
        if given is not None:
            check_tensor(name, given, (q.shape[-2],), FLOAT_DTYPES, q.device)
    if tensors.key_mask is not None:
        check_tensor("key_mask", tensors.key_mask, (len(tensors.seq_lens), "keys"), (torch.bool,), q.device)
    if options.softcap is not None:
        check_divisor("softcap", options.softcap, ", or None for no cap")


def score_scale(head_dim: int, scale: float | None, k_factor: float | None) -> float:
    """What multiplies the products of q and the stored keys."""
    scale = head_dim**-0.5 if scale is None else check_number("scale", scale)
    return check_number("scale · k_scale", scale * (k_factor or 1))


def cache_problem(q: Tensor, v_cache: Tensor, page_size: int) -> dict[str, object]:
    """For `configured`. The lengths are not part of it, since only the GPU knows them."""
    return {
        "heads": (q.shape[-2], v_cache.shape[1]),
        "head_dims": (q.shape[-1], v_cache.shape[3]),
        "page_size": page_size,
        "dtypes": (q.dtype, v_cache.dtype),
    }
