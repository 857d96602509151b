"""Triton attention kernels. `kcli.references` has the same mathematics in plain PyTorch."""

from kcli.kernels.decode.colossal import flash_decoding_attention
from kcli.kernels.decode.context_parallel import context_parallel_decode
from kcli.kernels.decode.paged import paged_decode
from kcli.kernels.decode.shared_prefix import shared_prefix_decode
from kcli.kernels.merge.pair import merge_attn_states
from kcli.kernels.merge.states import merge_states
from kcli.kernels.mta.function import multi_token_attention
from kcli.kernels.mta.module import MultiTokenAttention

__all__ = [
    "MultiTokenAttention",
    "context_parallel_decode",
    "flash_decoding_attention",
    "merge_attn_states",
    "merge_states",
    "multi_token_attention",
    "paged_decode",
    "shared_prefix_decode",
]
