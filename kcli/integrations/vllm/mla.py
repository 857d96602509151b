"""The backend for latent attention. It decodes with `mla_decode`; vLLM's base classes do all the rest."""

from typing import Any, ClassVar

from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport, AttentionLayer

from kcli.integrations.vllm.backend import KcliBackend
from kcli.kernels import mla_decode


class KcliMlaImpl(MLACommonImpl):
    supports_dcp = False

    def __init__(self, **arguments: Any) -> None:
        for name in ("alibi_slopes", "sliding_window", "logits_soft_cap", "sinks"):
            if arguments.get(name) is not None:
                raise NotImplementedError(f"kcli does not support {name} in latent attention")
        super().__init__(**arguments)
        self.supports_quant_query_input = False

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_cache: Tensor, attn_metadata: Any, layer: AttentionLayer
    ) -> tuple[Tensor, None]:
        """q's tokens are the same number from each sequence."""
        seq_lens = attn_metadata.decode.seq_lens
        parts = q.tensor_split([self.kv_lora_rank], -1) if isinstance(q, Tensor) else q
        latent, rotary = (part.unflatten(0, (len(seq_lens), -1)) for part in parts)
        out = mla_decode(
            (latent, rotary),
            kv_cache,
            seq_lens,
            attn_metadata.decode.block_table,
            scale=self.scale,
            latent_dim=self.kv_lora_rank,
            kv_scale=layer._k_scale if kv_cache.itemsize == 1 else None,
        )
        return out.flatten(0, 1), None


class KcliMlaMetadataBuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.UNIFORM

    def build(self, *args: Any, **kwargs: Any) -> Any:
        metadata = super().build(*args, **kwargs)
        context = metadata.prefill and metadata.prefill.chunked_context
        # vLLM 0.26 takes the prompts with cached keys to come first, but its newer runner sorts by length.
        if hasattr(context, "prefill_tokens_with_context"):
            context.prefill_tokens_with_context = None
        return metadata


class KcliMlaBackend(MLACommonBackend):
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]
    get_supported_kernel_block_sizes = staticmethod(KcliBackend.get_supported_kernel_block_sizes)
    supports_compute_capability = KcliBackend.supports_compute_capability

    @staticmethod
    def get_name() -> str:
        return "KCLI"

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return 64  # a whole tile of the Hopper kernel

    @staticmethod
    def get_impl_cls() -> type[KcliMlaImpl]:
        return KcliMlaImpl

    @staticmethod
    def get_builder_cls() -> type[KcliMlaMetadataBuilder]:
        return KcliMlaMetadataBuilder


class CustomMlaBackend(KcliMlaBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"
