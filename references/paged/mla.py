"""Multi-head latent attention of new tokens, in its absorbed form."""

import torch
from torch import Tensor

from kcli.references.paged.decode import paged_decode


def mla_decode(
    q: Tensor | tuple[Tensor, Tensor],
    kv_cache: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    *,
    scale: float,
    latent_dim: int = 512,
    kv_scale: float | Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Decoding with one KV head, whose keys are the cache's rows, and its values their first channels."""
    keys = kv_cache[:, None]
    return paged_decode(
        q if isinstance(q, Tensor) else torch.cat(q, -1),
        keys,
        keys[..., :latent_dim],
        seq_lens,
        block_tables,
        scale=scale,
        k_scale=kv_scale,
        v_scale=kv_scale,
        return_lse=return_lse,
    )
