"""Each kernel's mathematics in plain PyTorch: any device, any floating dtype, no regard for speed."""

from kcli.references.decode import paged_decode, shared_prefix_decode
from kcli.references.merge import merge_attn_states, merge_states
from kcli.references.mta import multi_token_attention

__all__ = [
    "merge_attn_states",
    "merge_states",
    "multi_token_attention",
    "paged_decode",
    "shared_prefix_decode",
]
