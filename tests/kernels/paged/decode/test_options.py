"""Several new tokens, windows, caps, biases, sinks and fp8 caches."""

import math
import random
import re

import pytest
import torch

from kcli import references
from kcli.kernels import merge_attn_states, paged_decode
from kcli.kernels.paged.decode.kernel import decode_kernel
from tests.kernels.paged.support import FP8_DTYPES, assert_matches_reference, check, make
from tests.support import DEVICE, DTYPES, scrambled


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("seed", range(10))
def test_random_options_together(seed, dtype):
    rng = random.Random(seed)
    kv_heads, cache_dtype = rng.choice((1, 2)), rng.choice((None, *FP8_DTYPES))
    heads, lengths = kv_heads * rng.choice((1, 3, 8)), [rng.randint(0, 400), rng.randint(0, 9)]
    inputs = make(
        lengths, heads, kv_heads, rng.choice((16, 33, 64, 80, 128, 256)), rng.choice((1, 7, 16, 48)), dtype,
        tokens=rng.choice((None, 1, 2, 5, 11)), cache_dtype=cache_dtype,
    )  # fmt: skip
    options = {
        "window_left": rng.choice((None, 0, 17, 150)),
        "softcap": rng.choice((None, 1.5, 50)),
        "alibi_slopes": rng.choice((None, scrambled(torch.rand(heads, device=DEVICE) / 9, rng))),
        "sinks": rng.choice((None, scrambled(3 * torch.randn(heads, device=DEVICE, dtype=dtype), rng))),
    }
    if cache_dtype:
        options |= {
            name: rng.choice((None, 0.3, inputs["q"].new_tensor([1.7]))) for name in ("k_scale", "v_scale")
        }
    if seed % 2:
        inputs = {name: scrambled(tensor, rng) for name, tensor in inputs.items()}
    check(inputs, **options)


def test_more_new_tokens_than_the_length():
    inputs = make([2], kv_heads=4, tokens=4)
    out, lse = paged_decode(**inputs, return_lse=True)
    assert not out[0, :2].any()
    assert lse[:, :2].isneginf().all()
    assert torch.equal(out[0, 2], inputs["v_cache"][0, :, 0])


def test_no_new_tokens():
    out, lse = paged_decode(**make([5], tokens=0), return_lse=True)
    assert (out.shape, lse.shape) == ((1, 0, 4, 32), (4, 0))


@pytest.mark.parametrize(("window_left", "mean"), [(3, 7.5), (0, 9), (9, 4.5), (2**40, 4.5)])
def test_a_window_holds_the_query_and_that_many_before_it(window_left, mean):
    inputs = make([10])
    inputs["q"].zero_()
    inputs["v_cache"][:] = torch.arange(16, device=DEVICE)[:, None]
    assert (paged_decode(**inputs, window_left=window_left) == mean).all()


def test_keys_before_the_window_have_no_effect():
    inputs = make([100], tokens=3)
    expected = paged_decode(**inputs, window_left=20)
    table = inputs["block_tables"][0]
    for cache in (inputs["k_cache"], inputs["v_cache"]):
        cache[table[:4]] = cache[table[4], :, :13] = torch.nan  # the first query is at 97
    assert torch.equal(paged_decode(**inputs, window_left=20), expected)


@pytest.mark.parametrize(
    ("length", "group", "dtype", "cache_dtype", "value"),
    [
        (40, 24, torch.float32, None, torch.nan),  # a token's heads lie in two blocks of rows
        (700, 2, torch.float16, None, torch.inf),
        (40, 1, torch.float16, torch.float8_e4m3fn, torch.nan),
        pytest.param(9000, 16, torch.bfloat16, None, torch.nan, marks=pytest.mark.gpu),
        pytest.param(9000, 4, torch.bfloat16, torch.float8_e5m2, torch.inf, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("function", [paged_decode, references.paged_decode])
def test_a_bad_value_spoils_only_the_tokens_that_see_it(function, length, group, dtype, cache_dtype, value):
    """One value is a later token's. The other has left the window of all but the first token."""
    inputs = make([length, 20], 2 * group, dtype=dtype, tokens=4, cache_dtype=cache_dtype)
    expected, values = function(**inputs, window_left=length - 9), inputs["v_cache"].float()
    for position, channel, tokens in ((length - 2, 3, [2, 3]), (5, 8, [0])):
        values[inputs["block_tables"][0, position // 16], 1, position % 16, channel] = value
        expected[0, tokens, group:, channel] = torch.nan
    out = function(**inputs | {"v_cache": values.to(cache_dtype or dtype)}, window_left=length - 9)
    torch.testing.assert_close(out.where(out.isfinite(), torch.nan), expected, rtol=0, atol=0, equal_nan=True)


def test_a_query_that_sees_nothing_gives_its_sink():
    sinks = torch.tensor([-torch.inf, -300, 0.5, 300], device=DEVICE)
    inputs = make([0, 200])
    out, lse = paged_decode(**inputs, sinks=sinks, return_lse=True)
    assert not out[0].any()
    torch.testing.assert_close(lse[:, 0], sinks)
    assert_matches_reference((out, lse), inputs, sinks=sinks)


@pytest.mark.parametrize("function", [paged_decode, references.paged_decode])
def test_a_key_mask_hides_its_false_keys_and_those_beyond_it(function):
    inputs = make([9], 1, 1, page_size=9)
    inputs["q"].zero_()
    inputs["v_cache"][:] = torch.arange(9, device=DEVICE)[:, None]
    out = function(**inputs, key_mask=torch.tensor([[False, True, False, True]], device=DEVICE))
    assert out.unique().tolist() == [2]


@pytest.mark.parametrize("seed", range(12 if DEVICE.type == "cuda" else 3))
def test_random_key_masks_over_paged_and_contiguous_caches(seed):
    rng = random.Random(seed)
    longest = rng.randint(100, 5000 if DEVICE.type == "cuda" else 500)
    lengths, page_size = [longest, rng.randrange(longest)], 16 if seed % 3 == 2 else longest
    inputs = make(lengths, page_size=page_size, tokens=3 if seed % 3 == 1 else None)
    table = inputs["block_tables"]
    key_mask = torch.rand(2, table.shape[1] * page_size, device=DEVICE) < 0.7
    key_mask[0, : longest // 2] = False
    for name in ("k_cache", "v_cache"):
        inputs[name][table] = inputs[name][table].masked_fill(
            ~key_mask.view(2, -1, 1, page_size, 1), torch.nan
        )
    check(
        inputs,
        key_mask=scrambled(key_mask, rng) if seed < 2 else key_mask,
        window_left=300 if seed % 2 else None,
    )


@pytest.mark.gpu
def test_a_growing_contiguous_cache_compiles_nothing():
    counts = set()
    for length in (5, 1, 16, 17, 300):
        key_mask = torch.rand(2, length, device=DEVICE) < 0.7
        check(make([length, length], page_size=length), key_mask=key_mask)
        counts.add(len(decode_kernel.device_caches[DEVICE.index][0]))
    assert len(counts) == 1


def test_states_merge_with_the_sinks_in_one_of_them():
    inputs, sinks = make([64, 64], dtype=torch.float32, tokens=2), torch.randn(4, device=DEVICE) + 4
    states = []
    for hidden, own_sinks in ((slice(0, 2), sinks), (slice(2, 4), None)):
        table = inputs["block_tables"].clone()
        table[:, hidden] = -1
        out, lse = paged_decode(**inputs | {"block_tables": table}, sinks=own_sinks, return_lse=True)
        states += [out.flatten(0, 1), lse]
    merge_attn_states(states[0], *states, states[1])
    assert_matches_reference((states[0].view_as(inputs["q"]), states[1]), inputs, sinks=sinks)


@pytest.mark.parametrize("cache_dtype", FP8_DTYPES)
@pytest.mark.parametrize("length", [5, 1500])
def test_an_fp8_cache_is_its_dequantised_values(cache_dtype, length):
    inputs = make([length], cache_dtype=cache_dtype)
    results = paged_decode(**inputs, k_scale=0.25, v_scale=torch.tensor(0.5, device=DEVICE), return_lse=True)
    real = {"k_cache": inputs["k_cache"].half() * 0.25, "v_cache": inputs["v_cache"].half() * 0.5}
    assert_matches_reference(results, inputs | real)


@pytest.mark.parametrize("cache_dtype", FP8_DTYPES)
def test_every_fp8_value_is_read_exactly(cache_dtype):
    inputs = make([1], 1, 1, 256, 1, cache_dtype=cache_dtype)
    inputs["v_cache"].view(torch.uint8)[:] = torch.arange(256, device=DEVICE)
    expected = inputs["v_cache"].half().view(1, 1, 256)
    torch.testing.assert_close(paged_decode(**inputs), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("magnitude", [1e-9, 1e9])
def test_bf16_queries_beyond_fp16s_range_over_an_fp8_cache(magnitude):
    inputs = make([300], dtype=torch.bfloat16, cache_dtype=torch.float8_e4m3fn)
    inputs["q"] *= magnitude
    check(inputs, scale=0.2 / magnitude)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window_left": -1}, "window_left is -1, but must be at least 0, or None for no window"),
        ({"window_left": 2.5}, "window_left is a float, but must be an int"),
        ({"softcap": 0}, "softcap is 0.0, but must be positive, or None for no cap"),
        ({"softcap": math.inf}, "softcap is inf, but must be finite"),
        ({"alibi_slopes": torch.ones(2, 4)}, "alibi_slopes has shape [2, 4], but must be [4]"),
        ({"sinks": [0.0] * 4}, "sinks is a list, but must be a tensor"),
        ({"key_mask": torch.ones(1, 5)}, "key_mask has dtype torch.float32, but must be torch.bool"),
        ({"k_scale": 0}, "k_scale is 0.0, but must be positive"),
        ({"v_scale": torch.ones(2)}, "v_scale has shape [2], but must be [1]"),
        ({"v_scale": "1"}, "v_scale is a str, but must be a number"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        paged_decode(**make([5], cache_dtype=torch.float8_e4m3fn), **options)


def test_a_scale_needs_an_fp8_cache():
    with pytest.raises(ValueError, match="k_scale is for an fp8 cache, but the cache has dtype"):
        paged_decode(**make([5]), k_scale=0.5)
