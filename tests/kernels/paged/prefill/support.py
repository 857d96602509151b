"""What the prefill tests share. A batch is a list of (queries, length)."""

import itertools

import torch

from kcli import references
from kcli.kernels import paged_attention
from kcli.kernels.paged.prefill import launch
from kcli.kernels.runtime.device import is_hopper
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


def counting(batch, **sizes):
    """q = 0 and V[j] = j, so a row's result is the mean position of the keys that it sees."""
    inputs = make(batch, 1, 1, **sizes)
    inputs["q"].zero_()
    values = inputs["v_cache"][inputs["block_tables"]]
    inputs["v_cache"][inputs["block_tables"]] = values * 0 + positions(inputs)[:, None, :, None]
    return inputs


def means(out):
    assert torch.equal(out, out[..., :1].expand_as(out))
    return out[:, 0, 0].tolist()


def compiled_variants(kernel):
    function = (
        launch.hopper_prefill_kernel if kernel == "gluon" and is_hopper(DEVICE) else launch.prefill_kernel
    )
    return len(function.device_caches[DEVICE.index][0])


def assert_matches_reference(results, inputs, **options):
    exact = {name: upcast(tensor) for name, tensor in inputs.items()}
    assert_right(
        results, *(references.paged_attention(**x, **options, return_lse=True) for x in (exact, inputs))
    )


def check(inputs, **options):
    assert_matches_reference(paged_attention(**inputs, **options, return_lse=True), inputs, **options)
