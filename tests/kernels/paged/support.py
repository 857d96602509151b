"""What the decoders' tests share."""

import math

import torch

from kcli import references
from kcli.kernels import paged_decode
from tests.support import DEVICE, assert_right, upcast

FP8_DTYPES = [torch.float8_e4m3fn, torch.float8_e5m2]


def make(
    lengths, heads=4, kv_heads=2, head_dim=32, page_size=16, dtype=torch.float16, width=None, tokens=None,
    cache_dtype=None, v_head_dim=None,
):  # fmt: skip
    width = width or max(1, math.ceil(max(lengths) / page_size))
    pages = len(lengths) * width
    q_shape = (len(lengths), *([] if tokens is None else [tokens]), heads, head_dim)
    k_shape, v_shape = ((pages, kv_heads, page_size, size) for size in (head_dim, v_head_dim or head_dim))
    return {
        "q": 2 * torch.randn(q_shape, dtype=dtype, device=DEVICE),
        "k_cache": torch.randn(k_shape, dtype=dtype, device=DEVICE).to(cache_dtype or dtype),
        "v_cache": torch.randn(v_shape, dtype=dtype, device=DEVICE).to(cache_dtype or dtype),
        "seq_lens": torch.tensor(lengths, dtype=torch.int32, device=DEVICE),
        "block_tables": torch.randperm(pages, dtype=torch.int32, device=DEVICE).view(-1, width),
    }


def assert_matches_reference(results, inputs, **options):
    exact = {name: upcast(tensor) for name, tensor in inputs.items()}
    assert_right(
        results, *(references.paged_decode(**x, **options, return_lse=True) for x in (exact, inputs))
    )


def check(inputs, **options):
    assert_matches_reference(paged_decode(**inputs, **options, return_lse=True), inputs, **options)
