"""Triton attention kernels. `kcli.references` has the same mathematics in plain PyTorch."""

from kcli.kernels.decode.append import append_kv
from kcli.kernels.decode.colossal import flash_decoding_attention
from kcli.kernels.decode.context_parallel import context_parallel_decode
from kcli.kernels.decode.paged import paged_decode
from kcli.kernels.decode.shared_prefix import shared_prefix_decode
from kcli.kernels.merge.pair import merge_attn_states
from kcli.kernels.merge.states import merge_states
from kcli.kernels.mta.function import multi_token_attention
from kcli.kernels.mta.module import MultiTokenAttention
from kcli.kernels.mta_layer.function import mta_attention
from kcli.kernels.mta_layer.module import MTAAttention
from kcli.kernels.reorder.build import reblock
from kcli.kernels.reorder.factors import landmark_direction_factors, landmark_single_direction_factor
from kcli.kernels.reorder.hilbert import hilbert_midpoint_sample_indices
from kcli.kernels.reorder.layout import BlockLayout
from kcli.kernels.sparse.attend import sparse_attention
from kcli.kernels.sparse.route import route_blocks

__all__ = [
    "BlockLayout",
    "MTAAttention",
    "MultiTokenAttention",
    "append_kv",
    "context_parallel_decode",
    "flash_decoding_attention",
    "hilbert_midpoint_sample_indices",
    "landmark_direction_factors",
    "landmark_single_direction_factor",
    "merge_attn_states",
    "merge_states",
    "mta_attention",
    "multi_token_attention",
    "paged_decode",
    "reblock",
    "route_blocks",
    "shared_prefix_decode",
    "sparse_attention",
]
