"""`paged_decode`'s arguments on the host, and the checks on them."""

from typing import NamedTuple

import torch
from torch import Tensor

from kcli.kernels.paged.cache import (
    check_caches,
    check_heads,
    check_new_tokens,
    check_options,
    check_output,
    check_tables,
)


class Tensors(NamedTuple):
    """In the kernel's order."""

    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    seq_lens: Tensor
    block_tables: Tensor
    out: Tensor
    lse: Tensor | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    key_mask: Tensor | None


class Options(NamedTuple):
    scale: float | None
    window_left: int | None
    softcap: float | None
    k_factor: float | None
    v_factor: float | None
    batch_invariant: bool
    chunked_keys: bool
    fp32_out: bool
    v_is_even: bool  # its address, so that fp8 can be loaded in pairs


def check_call(tensors: Tensors, options: Options) -> None:
    q, v_cache = tensors.q, tensors.v_cache
    check_new_tokens("q", q)
    check_caches(q, tensors.k_cache, v_cache, chunked_keys=options.chunked_keys)
    check_tables(len(q), tensors.seq_lens, tensors.block_tables, q.device)
    check_heads(q, v_cache)
    check_output(tensors.out, q, v_cache.shape[3], torch.float32 if options.fp32_out else q.dtype)
    check_options(tensors, options)
