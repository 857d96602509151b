"""Triton attention kernels. `kcli.references` has the same mathematics in plain PyTorch."""

from kcli.kernels.decode.colossal import flash_decoding_attention
from kcli.kernels.decode.paged import paged_decode
from kcli.kernels.mta.function import multi_token_attention
from kcli.kernels.mta.module import MultiTokenAttention

__all__ = ["MultiTokenAttention", "flash_decoding_attention", "multi_token_attention", "paged_decode"]
