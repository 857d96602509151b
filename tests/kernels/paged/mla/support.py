"""What the MLA tests share."""

import torch

from kcli import references
from kcli.kernels import mla_decode
from tests.kernels.paged import support
from tests.support import DEVICE, assert_right, upcast

# The Hopper kernel takes only real widths, which are slow to interpret.
WIDTHS = (512, 64) if DEVICE.type == "cuda" else (32, 16)


def make(lengths, heads=5, widths=WIDTHS, **sizes):
    """Every slot past a length holds NaN."""
    inputs = support.make(lengths, heads, 1, sum(widths), v_head_dim=1, **sizes)
    cache, table = inputs.pop("k_cache")[:, 0], inputs["block_tables"]
    del inputs["v_cache"]
    positions = torch.arange(table.shape[1] * cache.shape[1], device=DEVICE).view(table.shape[1], -1, 1)
    values = cache.float()
    values[table] = values[table].masked_fill(positions >= inputs["seq_lens"].view(-1, 1, 1, 1), torch.nan)
    return inputs | {
        "kv_cache": values.to(cache.dtype),
        "scale": sum(widths) ** -0.5,
        "latent_dim": widths[0],
    }


def key_at(inputs, sequence, position):
    page_size = inputs["kv_cache"].shape[1]
    return inputs["kv_cache"][inputs["block_tables"][sequence, position // page_size], position % page_size]


def assert_matches_reference(results, inputs):
    exact = {name: upcast(value) for name, value in inputs.items()}
    assert_right(results, *(references.mla_decode(**x, return_lse=True) for x in (exact, inputs)))


def check(inputs):
    assert_matches_reference(mla_decode(**inputs, return_lse=True), inputs)
