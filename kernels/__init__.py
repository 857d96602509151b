"""Triton attention kernels. `kcli.references` has the same mathematics in plain PyTorch."""

from kcli.kernels.merge.pair import merge_attn_states
from kcli.kernels.merge.states import merge_states
from kcli.kernels.mta.layer.cache import MTACache
from kcli.kernels.mta.layer.checkpoints import convert_mta_state_dict
from kcli.kernels.mta.layer.function import mta_attention
from kcli.kernels.mta.layer.module import MTAAttention
from kcli.kernels.mta.scores.function import multi_token_attention
from kcli.kernels.mta.scores.module import MultiTokenAttention
from kcli.kernels.paged.append import append_kv, write_kv
from kcli.kernels.paged.decode.colossal import flash_decoding_attention
from kcli.kernels.paged.decode.context_parallel import context_parallel_decode
from kcli.kernels.paged.decode.function import paged_decode
from kcli.kernels.paged.mla.function import mla_decode
from kcli.kernels.paged.prefill.function import paged_attention
from kcli.kernels.paged.prefix.function import shared_prefix_decode
from kcli.kernels.runtime.config import configured
from kcli.kernels.video.budget.function import VideoStats, video_attention
from kcli.kernels.video.layout import BlockLayout
from kcli.kernels.video.reblock.factors import landmark_direction_factors, landmark_single_direction_factor
from kcli.kernels.video.reblock.function import reblock
from kcli.kernels.video.reblock.hilbert import hilbert_midpoint_sample_indices
from kcli.kernels.video.sparse.function import route_blocks, sparse_attention

__all__ = [
    "BlockLayout",
    "MTAAttention",
    "MTACache",
    "MultiTokenAttention",
    "VideoStats",
    "append_kv",
    "configured",
    "context_parallel_decode",
    "convert_mta_state_dict",
    "flash_decoding_attention",
    "hilbert_midpoint_sample_indices",
    "landmark_direction_factors",
    "landmark_single_direction_factor",
    "merge_attn_states",
    "merge_states",
    "mla_decode",
    "mta_attention",
    "multi_token_attention",
    "paged_attention",
    "paged_decode",
    "reblock",
    "route_blocks",
    "shared_prefix_decode",
    "sparse_attention",
    "video_attention",
    "write_kv",
]
