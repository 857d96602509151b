"""`mla_decode`'s arguments on the host, and the checks on them."""

from typing import NamedTuple

from torch import Tensor

from kcli.kernels.common.fp8 import FP8_FORMATS
from kcli.kernels.paged.cache import MAX_HEAD_DIM, check_new_tokens, check_output, check_scale, check_tables
from kcli.kernels.runtime.arguments import check_tensor

MAX_ROTARY_DIM = 64


class Tensors(NamedTuple):
    """In the order of `Pointers`."""

    q: Tensor
    q_rotary: Tensor | None  # if q has only the latent channels
    kv_cache: Tensor
    seq_lens: Tensor
    block_tables: Tensor
    out: Tensor
    lse: Tensor | None
    kv_scale: Tensor | None


class Options(NamedTuple):
    scale: float
    latent_dim: int
    kv_factor: float | None


def check_latent_dim(latent_dim: int) -> int:
    if not 0 < latent_dim <= MAX_HEAD_DIM:
        raise ValueError(f"latent_dim is {latent_dim}, but must be from 1 to {MAX_HEAD_DIM}")
    return latent_dim


def check_call(tensors: Tensors, options: Options) -> None:
    q, cache = tensors.q, tensors.kv_cache
    check_new_tokens("q", q)
    check_tensor("kv_cache", cache, ("pages", "page_size", "width"), (q.dtype, *FP8_FORMATS), q.device)
    if cache.shape[1] == 0:
        raise ValueError("kv_cache has pages of 0 tokens, but they must hold at least 1")
    _check_widths(q, tensors.q_rotary, cache.shape[2], options.latent_dim)
    check_tables(len(q), tensors.seq_lens, tensors.block_tables, q.device)
    check_output(tensors.out, q, options.latent_dim, q.dtype)
    check_scale("kv_scale", options.kv_factor, tensors.kv_scale, cache)


def _check_widths(q: Tensor, q_rotary: Tensor | None, width: int, latent_dim: int) -> None:
    if q.shape[-2] == 0:
        raise ValueError("q has 0 heads, but must have at least 1")
    if q_rotary is None:
        if q.shape[-1] != width:
            raise ValueError(f"q has {q.shape[-1]} channels, but must have kv_cache's {width}")
    else:
        check_tensor("q's rotary part", q_rotary, (*q.shape[:-1], "rotary"), (q.dtype,), q.device)
        if q.shape[-1] + q_rotary.shape[-1] != width:
            raise ValueError(
                f"q's parts have {q.shape[-1]} + {q_rotary.shape[-1]} channels, but kv_cache has {width}"
            )
        if q.shape[-1] != latent_dim:
            raise ValueError(f"q's first part has {q.shape[-1]} channels, but latent_dim is {latent_dim}")
    if not 0 <= width - latent_dim <= MAX_ROTARY_DIM:
        raise ValueError(
            f"kv_cache has {width} channels, but must have latent_dim, {latent_dim}, "
            f"and 0 to {MAX_ROTARY_DIM} rotary ones"
        )
