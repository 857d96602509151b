import math
import random
import re

import pytest
import torch

from kcli import references
from kcli.kernels import append_kv, mla_decode
from kcli.kernels.paged.mla import launch
from kcli.kernels.paged.mla.config import MlaConfig
from kcli.kernels.runtime.config import override
from kcli.kernels.runtime.device import is_hopper
from tests.kernels.paged.mla.support import WIDTHS, assert_matches_reference, check, key_at, make
from tests.kernels.paged.support import FP8_DTYPES
from tests.support import DEVICE, DTYPES, scrambled

gpu = pytest.mark.gpu


@pytest.mark.parametrize("function", [mla_decode, references.mla_decode])
def test_the_rotary_channels_count_in_the_scores_and_not_in_the_values(function):
    q, cache = torch.zeros(1, 1, 576), torch.zeros(1, 16, 576)
    cache[0, 1, :513], q[..., 512] = 1, math.sqrt(192) * math.log(3)
    paging = torch.tensor([2], device=DEVICE), torch.tensor([[0]], device=DEVICE)
    out = function(q.half().to(DEVICE), cache.half().to(DEVICE), *paging, scale=192**-0.5)
    assert out.tolist() == [[[0.75] * 512]]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=gpu) for seed in (1, 2))])
def test_random_shapes(dtype, seed):
    rng = random.Random(f"{dtype} {seed}")
    lengths = [rng.randint(0, most) for most in (3, 400, 70)]
    heads, widths = rng.randint(1, 128 if seed else 20), rng.choice([(512, 64), (256, 32)])
    sizes = {"tokens": rng.choice([None, 2, 3]), "page_size": rng.choice([16, 48, 64, 256])}
    check(make(lengths, heads, widths, dtype=dtype, **sizes))


@pytest.mark.parametrize("seed", range(2))
def test_any_strides_and_widths(seed):
    rng = random.Random(seed)
    widths = rng.randint(1, 100), seed * rng.randint(1, 64)
    inputs = make([0, 90, 7], 3, widths, tokens=2, page_size=rng.randint(1, 9))
    inputs["out"] = torch.empty_like(inputs["q"][..., : widths[0]])
    views = {name: scrambled(x, rng) if isinstance(x, torch.Tensor) else x for name, x in inputs.items()}
    results = mla_decode(**views, return_lse=True)
    assert results[0] is views["out"]
    del inputs["out"]
    assert_matches_reference(results, inputs)


def test_a_pair_of_parts_equals_the_whole_q():
    inputs = make([100, 3], tokens=2)
    latent, rotary = inputs["q"].split(WIDTHS, -1)
    heads_first = latent.movedim(2, 0).contiguous().movedim(0, 2)  # as vLLM's is
    assert torch.equal(mla_decode(**inputs | {"q": (heads_first, rotary)}), mla_decode(**inputs))


@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "as_tensor"),
    [
        (torch.float16, FP8_DTYPES[0], True),
        (torch.float32, FP8_DTYPES[1], False),
        pytest.param(torch.bfloat16, FP8_DTYPES[0], False, marks=gpu),
        pytest.param(torch.bfloat16, FP8_DTYPES[1], True, marks=gpu),
    ],
)
def test_an_fp8_cache(dtype, cache_dtype, as_tensor):
    inputs = make([300, 0, 9], 20, dtype=dtype, cache_dtype=cache_dtype, tokens=2)
    if dtype == torch.bfloat16:  # beyond fp16's range
        inputs |= {"q": inputs["q"] * 2.0**20, "scale": inputs["scale"] * 2.0**-20}
    check(inputs | {"kv_scale": torch.tensor([0.7], device=DEVICE) if as_tensor else 0.7})


@pytest.mark.parametrize("sms", [1, 3, 12, 40])
def test_any_number_of_splits(sms):
    with override(MlaConfig, sms=sms):
        check(make([70, 2000 if DEVICE.type == "cpu" else 9000, 0, 130]))


@pytest.mark.parametrize("sizes", [(0, 1), (2, 0)])
def test_nothing_to_do(sizes):
    batch, tokens = sizes
    inputs = make([5, 9], tokens=tokens)
    inputs |= {name: inputs[name][:batch] for name in ("q", "seq_lens", "block_tables")}
    assert mla_decode(**inputs).shape == (batch, tokens, 5, WIDTHS[0])


def test_the_caches_two_parts_are_written_as_k_and_v():
    inputs = make([1, 20], widths=(512, 64))
    new = torch.randn(2, 1, 576).to(inputs["q"])
    parts = inputs["kv_cache"][:, None].split([512, 64], -1)
    append_kv(*new.split([512, 64], -1), *parts, inputs["seq_lens"], inputs["block_tables"])
    assert torch.equal(torch.stack([key_at(inputs, 0, 0), key_at(inputs, 1, 19)]), new[:, 0])


@pytest.mark.parametrize("tokens", [None, 2])
def test_a_contiguous_cache(tokens):
    check(make([37, 5], page_size=37, tokens=tokens))


def test_strided_lengths_and_tables():
    inputs = make([37, 5], tokens=2)
    check(
        inputs
        | {name: inputs[name].repeat_interleave(2, -1)[..., ::2] for name in ("seq_lens", "block_tables")}
    )


@gpu
@pytest.mark.parametrize(("batch", "heads", "tokens"), [(3, 16, None), (40, 128, 2), (600, 16, None)])
def test_one_graph_serves_any_lengths_with_steady_bits(batch, heads, tokens):
    longest, rng = 20_000 // batch + 300, random.Random(batch)
    inputs = make([longest] * batch, heads, tokens=tokens)
    mla_decode(**inputs, return_lse=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = mla_decode(**inputs, return_lse=True)
    for most in (longest, 70, 0):
        inputs["seq_lens"].copy_(torch.tensor([longest] + [rng.randint(0, most) for _ in range(batch - 1)]))
        graph.replay()
        assert_matches_reference(results, inputs)
        for _ in range(20):
            assert all(map(torch.equal, mla_decode(**inputs, return_lse=True), results))


@gpu
def test_table_widths_and_cache_sizes_compile_nothing(kernel):
    function = launch.hopper_mla_kernel if kernel == "gluon" and is_hopper(DEVICE) else launch.mla_kernel
    counts = set()
    for size in (1, 2, 16, 17):
        mla_decode(**make([9] * size, width=max(size, 2)))
        counts.add(len(function.device_caches[DEVICE.index][0]))
    assert len(counts) == 1
    assert counts != {0}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"scale": None}, "scale is missing. It has no default"),
        (lambda x: {"scale": math.nan}, "scale is nan"),
        (lambda x: {"q": x["q"][..., :192]}, "q has 192 channels, but must have kv_cache's 576"),
        (lambda x: {"q": (x["q"][..., :512], x["q"][..., :32])},
         "q's parts have 512 + 32 channels, but kv_cache has 576"),
        (lambda x: {"q": (x["q"][..., :64], x["q"][..., 64:])},
         "q's first part has 64 channels, but latent_dim is 512"),
        (lambda x: {"q": (x["q"][..., :512], x["q"][:1, :, :64])}, "q's rotary part has shape [1, 5, 64]"),
        (lambda x: {"q": (x["q"],)}, "a pair of its latent and rotary parts"),
        (lambda x: {"latent_dim": 256}, "576 channels, but must have latent_dim, 256, and 0 to 64 rotary"),
        (lambda x: {"latent_dim": 576}, "latent_dim is 576, but must be from 1 to 512"),
        (lambda x: {"q": x["q"][..., :288], "kv_cache": x["kv_cache"][..., :288]}, "has 288 channels"),
        (lambda x: {"kv_cache": x["kv_cache"][:, None]}, "but must be [pages, page_size, width]"),
        (lambda x: {"kv_scale": 2.0}, "kv_scale is for an fp8 cache"),
        (lambda x: {"out": torch.zeros_like(x["q"])}, "out has shape [2, 5, 576], but must be [2, 5, 512]"),
        (lambda x: {"seq_lens": x["seq_lens"][:1]}, "seq_lens has shape [1]"),
    ],
)  # fmt: skip
def test_bad_arguments_are_named_before_anything_is_written(change, message):
    inputs = make([5, 9], widths=(512, 64))
    inputs["out"] = out = torch.zeros_like(inputs["q"][..., :512])
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        mla_decode(**inputs | change(inputs))
    assert not out.any()
