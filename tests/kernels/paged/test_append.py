import random
import re

import pytest
import torch

from kcli import references
from kcli.kernels import append_kv, write_kv
from tests.kernels.paged.support import FP8_DTYPES, make
from tests.support import DEVICE, DTYPES, scrambled

CACHES = ("k_cache", "v_cache")


def make_append(lengths, kv_heads=2, **shape):
    inputs = make(lengths, kv_heads, kv_heads, **shape)
    k = inputs.pop("q")
    return {"k": k, "v": torch.randn_like(k), **inputs}


def make_write(slots, **shape):
    """Into a cache of one page for each token."""
    inputs = make_append([1] * len(slots), **shape)
    return {name: inputs[name] for name in ("k", "v", *CACHES)} | {
        "slots": torch.tensor(slots, device=DEVICE)
    }


def check(inputs, **scales):
    function = write_kv if "slots" in inputs else append_kv
    expected = inputs | {name: inputs[name].clone() for name in CACHES}
    getattr(references, function.__name__)(**expected, **scales)
    assert function(**inputs, **scales) is None
    for name in CACHES:
        torch.testing.assert_close(
            inputs[name].float(), expected[name].float(), rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("seed", range(6))
def test_random_shapes_and_strides(seed, dtype):
    rng = random.Random(seed)
    cache_dtype = rng.choice((None, *FP8_DTYPES))
    inputs = make_append(
        [rng.randint(0, 40), rng.randint(0, 3)], rng.randint(1, 11), head_dim=rng.randint(16, 256),
        page_size=rng.randint(1, 20), dtype=dtype, tokens=rng.choice((None, 1, 4)), cache_dtype=cache_dtype,
    )  # fmt: skip
    for name in ("seq_lens", "block_tables"):
        inputs[name] = inputs[name].to(rng.choice((torch.int32, torch.int64)))
    scales = {"k_scale": 0.003, "v_scale": torch.tensor([0.7], device=DEVICE)} if cache_dtype else {}
    check({name: scrambled(tensor, rng) for name, tensor in inputs.items()}, **scales)


def test_tokens_land_at_the_end_of_their_sequence():
    inputs = make_append([17], tokens=2)
    append_kv(**inputs)
    first, second = inputs["block_tables"][0]
    assert torch.equal(inputs["k_cache"][first, :, 15], inputs["k"][0, 0])
    assert torch.equal(inputs["v_cache"][second, :, 0], inputs["v"][0, 1])


def test_tokens_without_a_place_are_dropped():
    inputs = make_append([32] * 7, tokens=3)
    inputs["seq_lens"] = torch.tensor([0, -5, 35, 2**32 + 5, 20, 20, 20], device=DEVICE)
    inputs["block_tables"] = inputs["block_tables"].long()
    inputs["block_tables"][4:, 1] = torch.tensor([-1, 14, 2**32])
    before = {name: inputs[name].clone() for name in CACHES}
    append_kv(**inputs)
    assert all(torch.equal(inputs[name], before[name]) for name in CACHES)


@pytest.mark.parametrize("cache_dtype", FP8_DTYPES)
def test_every_fp16_value_is_rounded_to_nearest_and_saturated(cache_dtype):
    inputs = make_append([1], 256, head_dim=256, page_size=1, cache_dtype=cache_dtype)
    inputs["k"].view(torch.int16).view(-1)[:] = torch.arange(-(2**15), 2**15, device=DEVICE)
    check(inputs)
    assert inputs["k_cache"].float().nan_to_num(0, torch.inf).max() == torch.finfo(cache_dtype).max


def test_an_empty_batch():
    inputs = make_append([5])
    check(inputs | {name: inputs[name][:0] for name in ("k", "v", "seq_lens", "block_tables")})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"v": lambda v: v[:, None]}, "v has shape [2, 1, 2, 32], but must be [2, 2, 32]"),
        (dict.fromkeys("kv", lambda new: new[:, :1]), "k has 1 heads, but k_cache has 2"),
        (
            dict.fromkeys("kv", torch.Tensor.float),
            "k_cache has dtype torch.float16, but must be torch.float32",
        ),
        ({"v_cache": lambda cache: cache[:1].expand_as(cache)}, "v_cache is an expanded view"),
        ({"seq_lens": lambda lengths: lengths[:1]}, "seq_lens has shape [1], but must be [2]"),
        ({"k_scale": lambda scale: 2.0}, "k_scale is for an fp8 cache"),
    ],
)
def test_bad_arguments_are_named_before_anything_is_written(changes, message):
    inputs = make_append([5, 9])
    before = inputs["k_cache"].clone()
    with pytest.raises(ValueError, match=re.escape(message)):
        append_kv(**inputs | {name: change(inputs.get(name)) for name, change in changes.items()})
    assert torch.equal(inputs["k_cache"], before)


@pytest.mark.parametrize("function", [write_kv, references.write_kv])
def test_a_token_lands_in_its_slot_unless_that_is_outside_the_cache(function):
    inputs = make_write([37, -1, -16, 6 * 16, 2**32 + 1, 0])
    expected = {name: inputs[name].clone() for name in CACHES}
    function(**inputs)
    for name in "kv":
        cache = expected[f"{name}_cache"]
        cache[2, :, 5], cache[0, :, 0] = inputs[name][0], inputs[name][5]
        assert torch.equal(inputs[f"{name}_cache"], cache)


@pytest.mark.parametrize("seed", range(4))
def test_writing_with_random_shapes_and_strides(seed):
    rng = random.Random(seed)
    cache_dtype, page_size = (None, *FP8_DTYPES)[seed % 3], rng.randint(1, 20)
    slots = rng.sample(range(-2, 7 * page_size + 2), 7)
    sizes = {"kv_heads": rng.randint(1, 11), "head_dim": rng.randint(1, 256), "page_size": page_size}
    inputs = make_write(slots, cache_dtype=cache_dtype, **sizes)
    inputs["slots"] = inputs["slots"].to(rng.choice((torch.int32, torch.int64)))
    scales = {"k_scale": 0.003, "v_scale": torch.tensor([0.7], device=DEVICE)} if cache_dtype else {}
    check({name: scrambled(tensor, rng) for name, tensor in inputs.items()}, **scales)


def test_a_prepared_write_serves_other_numbers_of_tokens():
    inputs = make_write(list(range(8)))
    for tokens in (5, 8, 6, 0):
        inputs["k"].normal_()
        check(inputs | {name: inputs[name][:tokens] for name in ("k", "v", "slots")})
    for name, message in (("slots", r"slots has shape \[7\]"), ("v", r"v has shape \[7, 2, 32\]")):
        with pytest.raises(ValueError, match=message):
            write_kv(**inputs | {name: inputs[name][:7]})
