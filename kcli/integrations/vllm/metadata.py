"""A step's metadata. The kernel schedules itself from vLLM's own buffers, so one graph serves any batch."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, CommonAttentionMetadata


@dataclass
class KcliMetadata:
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor


class KcliMetadataBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:  # abstract in vLLM
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> KcliMetadata:
        step = common_attn_metadata
        if step.causal is not True:
            raise NotImplementedError("kcli supports only causal attention in vLLM")
        if step.rswa_prefix_lens is not None:
            raise NotImplementedError("kcli does not support reference sliding windows (R-SWA)")
        batch = step.num_reqs
        return KcliMetadata(
            step.query_start_loc[: batch + 1], step.seq_lens[:batch], step.block_table_tensor[:batch]
        )

    def update_draft_decode_metadata(self, metadata: KcliMetadata) -> None:
        """There is nothing to update: the drafter changes those buffers in place."""
