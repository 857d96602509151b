"""Decoding behind a prefix that the whole batch shares."""

import torch
from torch import Tensor

from kcli.references.paged.decode import paged_decode


def shared_prefix_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    prefix_len: int,
    *,
    scale: float | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`paged_decode`, with every sequence's first `prefix_len` tokens on the pages that row 0 names."""
    in_prefix = torch.arange(block_tables.shape[1], device=q.device) < prefix_len // k_cache.shape[2]
    block_tables = torch.where(in_prefix, block_tables[:1], block_tables)
    return paged_decode(q, k_cache, v_cache, seq_lens, block_tables, scale=scale, return_lse=return_lse)
