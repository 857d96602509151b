"""Each kernel's mathematics in plain PyTorch: any device, any floating dtype, no regard for speed."""

from kcli.references.merge import merge_attn_states, merge_states
from kcli.references.mta.layer import gated_norm, mta_attention
from kcli.references.mta.scores import multi_token_attention
from kcli.references.paged.decode import append_kv, paged_decode, write_kv
from kcli.references.paged.mla import mla_decode
from kcli.references.paged.prefill import paged_attention
from kcli.references.paged.prefix import shared_prefix_decode
from kcli.references.video.budget import video_attention
from kcli.references.video.reblock import (
    BlockLayout,
    hilbert_midpoint_sample_indices,
    landmark_direction_factors,
    landmark_single_direction_factor,
    reblock,
)
from kcli.references.video.sparse import recall, route_blocks, sparse_attention

__all__ = [
    "BlockLayout",
    "append_kv",
    "gated_norm",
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
    "recall",
    "route_blocks",
    "shared_prefix_decode",
    "sparse_attention",
    "video_attention",
    "write_kv",
]
