"""The function that transformers calls in each attention layer."""

from typing import Any

import torch
from torch import Tensor

from kcli.integrations.transformers.mask import Mask, unpadded_mask
from kcli.integrations.transformers.pattern import Pattern, refuse
from kcli.kernels import paged_attention, paged_decode
from kcli.kernels.runtime.arguments import autocast_dtype

# Options with which some models change the scores. Others, such as `use_cache`, only pass through.
_REFUSED = {
    "position_bias": "a position bias",
    "indices": "sparse attention over chosen keys",
    "block_indices": "sparse attention over chosen blocks",
    "sinks": "this model's form of sinks",
}


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """From query [B, H, T, D], and key and value [B, Hkv, L, D or Dv], gives [B, T, H, Dv] and no weights."""
    if dropout:
        refuse("attention dropout, which model.eval() turns off")
    if options.get("output_attentions"):
        refuse("output_attentions, since it never forms the attention weights")
    for name, feature in _REFUSED.items():
        if options.get(name) is not None:
            refuse(feature)
    if dtype := autocast_dtype(query):
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)

    sizes = query.shape[0], query.shape[2], key.shape[2]
    mask = _own_mask(module, sizes, options, query.device) if attention_mask is None else attention_mask
    if not isinstance(mask, Mask):
        refuse("a 4-D attention mask, or one that the model has changed")
    if mask.sizes != sizes:
        refuse(f"a mask for [batch, queries, keys] = {list(mask.sizes)} in a layer with {list(sizes)}")
    mask.refuse_unnoticed_packing(options.get("position_ids"))
    if mask.seq_lens.device != query.device:  # the model is spread over several
        mask = mask.moved_to(query.device)

    q, tables = query.transpose(1, 2), (mask.seq_lens, mask.block_tables)
    shared: dict[str, Any] = {
        "scale": scaling,
        "window_left": mask.window_left,
        "softcap": softcap,
        "sinks": s_aux,
        "key_mask": mask.key_mask,
    }
    if mask.cu_seqlens_q is None:
        return paged_decode(q, key, value, *tables, **shared), None
    out = paged_attention(
        q.flatten(0, 1),
        key,
        value,
        mask.cu_seqlens_q,
        *tables,
        causal=mask.causal,
        first_keys=mask.first_keys,
        **shared,
    )
    return out.unflatten(0, q.shape[:2]), None


def _own_mask(
    module: torch.nn.Module, sizes: tuple[int, int, int], options: dict[str, Any], device: torch.device
) -> Mask:
    """For a layer that gets none, such as a vision tower's."""
    causal = options.get("is_causal")
    if causal is None:
        causal = getattr(module, "is_causal", False)
    return unpadded_mask(Pattern(bool(causal), options.get("sliding_window")), sizes, sizes[2], device)
