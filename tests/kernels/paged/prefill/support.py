"""What the prefill tests share. A batch is a list of (queries, length)."""

import itertools

import torch

from kcli import references
from kcli.kernels import paged_attention
from tests.kernels.paged import support
from tests.support import DEVICE, assert_right, upcast


def make(batch, heads=4, kv_heads=2, head_dim=64, padding=0, **sizes):
    """Every slot past a length holds NaN."""
    queries, lengths = zip(*batch, strict=True)
    inputs = support.make(lengths, heads, kv_heads, head_dim, **sizes)
    inputs["q"] = 2 * torch.randn(
        sum(queries) + padding, heads, head_dim, dtype=inputs["q"].dtype, device=DEVICE
    )
    inputs["cu_seqlens_q"] = inputs["seq_lens"].new_tensor([0, *itertools.accumulate(queries)])
    is_unused = (positions(inputs) >= inputs["seq_lens"][:, None, None])[:, :, None, :, None]
    for name in ("k_cache", "v_cache"):
        cache, table = inputs[name].float(), inputs["block_tables"]
        cache[table] = cache[table].masked_fill(is_unused, torch.nan)
        inputs[name] = cache.to(inputs[name].dtype)
    return inputs


def positions(inputs):
    """Of a sequence's slots, [width, S]."""
    width, page_size = inputs["block_tables"].shape[1], inputs["k_cache"].shape[2]
    return torch.arange(width * page_size, device=DEVICE).view(width, page_size)


def assert_matches_reference(results, inputs, **options):
    exact = {name: upcast(tensor) for name, tensor in inputs.items()}
    assert_right(
        results, *(references.paged_attention(**x, **options, return_lse=True) for x in (exact, inputs))
    )


def check(inputs, **options):
    assert_matches_reference(paged_attention(**inputs, **options, return_lse=True), inputs, **options)
