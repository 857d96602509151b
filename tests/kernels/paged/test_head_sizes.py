"""Wide heads, and a head size of V's own."""

import pytest
import torch

from kcli import kernels, references
from tests.kernels.paged.prefill import support as prefill
from tests.kernels.paged.support import FP8_DTYPES, check, make

gpu = pytest.mark.gpu
SIZES = [
    {"head_dim": 512},
    {"head_dim": 192, "v_head_dim": 128},
    {"head_dim": 40, "v_head_dim": 300, "dtype": torch.float32, "page_size": 5},
    {"head_dim": 64, "v_head_dim": 160, "cache_dtype": FP8_DTYPES[0]},
    pytest.param({"head_dim": 512, "dtype": torch.float32}, marks=gpu),
    pytest.param({"head_dim": 512, "dtype": torch.bfloat16, "cache_dtype": FP8_DTYPES[0]}, marks=gpu),
    pytest.param({"head_dim": 144, "v_head_dim": 64, "dtype": torch.bfloat16}, marks=gpu),
    pytest.param({"head_dim": 192, "v_head_dim": 128, "cache_dtype": FP8_DTYPES[0]}, marks=gpu),
    pytest.param({"head_dim": 256, "v_head_dim": 48, "dtype": torch.bfloat16}, marks=gpu),
]


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_decoding(sizes):
    check(make([300, 0, 17], 5, 1, tokens=2, **sizes))


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_prefill(sizes):
    inputs = prefill.make([(20, 40), (1, 600)], 2, 1, padding=2, **sizes)
    inputs["block_tables"][0, 1] = -1  # which takes the Hopper kernel to its exact path
    prefill.check(inputs)


@pytest.mark.parametrize("sizes", [(192, 128), (24, 300)])
def test_writing(sizes):
    _, *caches, seq_lens, table = make([5, 20], head_dim=sizes[0], v_head_dim=sizes[1]).values()
    new, expected = [cache[:2, :, 0] * 2 for cache in caches], [cache.clone() for cache in caches]
    for library, targets in ((kernels, caches), (references, expected)):
        library.append_kv(*new, *targets, seq_lens, table)
        library.write_kv(*new, *targets, seq_lens * 2)
    assert all(map(torch.equal, caches, expected))


@pytest.mark.parametrize(
    ("call", "sizes", "message"),
    [
        (kernels.paged_decode, (513, 8), "q has head size 513, but it must be from 1 to 512"),
        (kernels.paged_decode, (8, 513), "v_cache has head size 513"),
        (lambda *x: kernels.shared_prefix_decode(*x, 16), (512, 512), "must be from 1 to 256"),
        (
            lambda *x: kernels.shared_prefix_decode(*x, 16),
            (16, 8),
            "v_cache has head size 8, but must have q's 16",
        ),
        (kernels.context_parallel_decode, (16, 8), "v_cache has head size 8, but must have q's 16"),
        (lambda *x: kernels.flash_decoding_attention(*x, 16), (16, 8), "v_cache has head size 8"),
    ],
)
def test_other_sizes_are_refused_by_name(call, sizes, message):
    with pytest.raises(ValueError, match=message):
        call(*make([20], head_dim=sizes[0], v_head_dim=sizes[1]).values())
