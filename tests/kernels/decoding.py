"""What the decoders' tests share."""

import math

import torch

from kcli import references
from tests.support import DEVICE, assert_right, upcast


def make(lengths, heads=4, kv_heads=2, head_dim=32, page_size=16, dtype=torch.float16, width=None):
    width = width or max(1, math.ceil(max(lengths) / page_size))
    pages = len(lengths) * width
    cache_shape = (pages, kv_heads, page_size, head_dim)
    return {
        "q": 2 * torch.randn(len(lengths), heads, head_dim, dtype=dtype, device=DEVICE),
        "k_cache": torch.randn(cache_shape, dtype=dtype, device=DEVICE),
        "v_cache": torch.randn(cache_shape, dtype=dtype, device=DEVICE),
        "seq_lens": torch.tensor(lengths, dtype=torch.int32, device=DEVICE),
        "block_tables": torch.randperm(pages, dtype=torch.int32, device=DEVICE).view(-1, width),
    }


def assert_matches_reference(results, inputs, **options):
    exact = {name: upcast(tensor) for name, tensor in inputs.items()}
    assert_right(
        results, *(references.paged_decode(**x, **options, return_lse=True) for x in (exact, inputs))
    )
