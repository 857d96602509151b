"""What the backend tells vLLM about itself. vLLM refuses by name whatever is not declared here."""

from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import AttentionBackend, MultipleOf
from vllm.v1.attention.backends import utils

from kcli.integrations.vllm.attention import FP8_DTYPES, KcliImpl
from kcli.integrations.vllm.metadata import KcliMetadataBuilder
from kcli.kernels.paged.cache import MAX_HEAD_DIM

# Memory orders of [pages, Hkv, S, 2D], and of the same behind an axis of layers.
_STRIDE_ORDERS = {"NHD": ((0, 2, 1, 3), (1, 0, 3, 2, 4)), "HND": ((0, 1, 2, 3), (1, 2, 0, 3, 4))}


class KcliBackend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *FP8_DTYPES]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "KCLI"

    @staticmethod
    def get_impl_cls() -> type[KcliImpl]:
        return KcliImpl

    @staticmethod
    def get_builder_cls() -> type[KcliMetadataBuilder]:
        return KcliMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(16)]  # as the Hopper kernel needs

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= MAX_HEAD_DIM

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    # vLLM 0.26 asks these two. Later versions lay the same cache out themselves.
    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        return _STRIDE_ORDERS[utils.get_kv_cache_layout()][include_num_layers_dimension]


class CustomBackend(KcliBackend):
    """vLLM looks a backend up by its name, so each slot has a class."""

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"
