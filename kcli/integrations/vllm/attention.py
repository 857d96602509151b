"""One attention layer in vLLM: a call of `write_kv`, and one of `paged_attention`."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.v1.attention.backend import AttentionImpl, AttentionLayer

from kcli.integrations.vllm.metadata import KcliMetadata
from kcli.kernels import paged_attention, write_kv

FP8_DTYPES = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


class KcliImpl(AttentionImpl):
    supports_dcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        if asked := [name for name, value in others.items() if value is not None]:
            raise NotImplementedError(f"kcli does not support the attention option {', '.join(asked)}")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        self.scale, self.kv_cache_dtype, self.sinks = float(scale), kv_cache_dtype, sinks
        self.alibi_slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        self.window_left = None if sliding_window is None else sliding_window - 1
        self.softcap = logits_soft_cap or None
        self.batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)

    def _caches(self, layer: AttentionLayer, kv_cache: Tensor) -> dict[str, Any]:
        """The kernels' arguments for vLLM's [pages, Hkv, S, 2D], which holds fp8 as bytes."""
        scales = {}
        if fp8 := FP8_DTYPES.get(self.kv_cache_dtype):
            kv_cache, scales = kv_cache.view(fp8), {"k_scale": layer._k_scale, "v_scale": layer._v_scale}
        k_cache, v_cache = kv_cache.chunk(2, -1)
        return {"k_cache": k_cache, "v_cache": v_cache, **scales}

    def do_kv_cache_update(
        self, layer: AttentionLayer, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        tokens = slot_mapping.shape[0]
        if key.shape[0] > tokens:  # padded for a piecewise graph
            key, value = key[:tokens], value[:tokens]
        write_kv(key, value, slots=slot_mapping, **self._caches(layer, kv_cache))

    def forward(
        self,
        layer: AttentionLayer,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: KcliMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("kcli does not quantise the attention's output")
        if attn_metadata is None:  # vLLM is measuring its memory
            return output.zero_()
        paged_attention(
            query,
            cu_seqlens_q=attn_metadata.query_start_loc,
            seq_lens=attn_metadata.seq_lens,
            block_tables=attn_metadata.block_table,
            scale=self.scale,
            window_left=self.window_left,
            softcap=self.softcap,
            alibi_slopes=self.alibi_slopes,
            sinks=self.sinks,
            batch_invariant=self.batch_invariant,
            out=output,
            **self._caches(layer, kv_cache),
        )
        return output
