import itertools
import random

import pytest
import torch

from kcli import references
from kcli.kernels import paged_attention
from tests.kernels.paged.prefill.support import (
    assert_matches_reference,
    check,
    counting,
    make,
    means,
)
from tests.kernels.paged.support import FP8_DTYPES
from tests.support import DEVICE, DTYPES, scrambled

gpu = pytest.mark.gpu
MIX = [(1, 300), (70, 70), (0, 9), (37, 200), (3, 2)]
BOTH = [paged_attention, references.paged_attention]


@pytest.mark.parametrize("function", BOTH)
def test_queries_are_a_sequences_last_positions(function):
    assert means(function(**counting([(3, 20)]))) == [8.5, 9, 9.5]
    chunks = [means(function(**counting([chunk]))) for chunk in ((7, 7), (10, 17), (3, 20))]
    assert [*itertools.chain(*chunks)] == means(function(**counting([(20, 20)])))


def test_sequences_come_in_any_order():
    expected = {(1, 1): [0], (3, 40): [18.5, 19, 19.5], (5, 5): [0, 0.5, 1, 1.5, 2], (1, 17): [8]}
    orders = list(itertools.permutations(expected))
    for order in orders if DEVICE.type == "cuda" else orders[::9]:
        assert means(paged_attention(**counting(order))) == [mean for key in order for mean in expected[key]]


@pytest.mark.parametrize("function", BOTH)
def test_rows_that_belong_to_nobody_get_zeros(function):
    inputs = counting([(3, 3), (0, 0), (2, 6), (0, 0)], padding=3)
    buffer = {"out": torch.full_like(inputs["q"], torch.nan)} if function is paged_attention else {}
    out, lse = function(**inputs, **buffer, return_lse=True)
    assert out is buffer.get("out", out)
    assert means(out) == [0, 0.5, 1, 2, 2.5, 0, 0, 0]
    assert lse[0].isneginf().tolist() == [False] * 5 + [True] * 3


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_mixed_batch(dtype):
    check(make(MIX, dtype=dtype, padding=40))


@pytest.mark.parametrize(
    ("head_dim", "page_size", "group"),
    [
        (64, 1, 5),
        (80, 48, 7),
        (128, 256, 1),
        pytest.param(128, 16, 5, marks=gpu),
        pytest.param(256, 64, 7, marks=gpu),
        pytest.param(192, 32, 130, marks=gpu),
        pytest.param(16, 128, 2, marks=gpu),
    ],
)
def test_k_and_v_as_halves_of_one_token_major_tensor(head_dim, page_size, group):
    batch = [(1, 70), (21, 100)] if DEVICE.type == "cpu" else [*MIX, (1, 3000), (300, 1111)]
    inputs = make(batch, 2 * group, 2, head_dim, page_size=page_size)
    both = torch.cat([inputs["k_cache"], inputs["v_cache"]], -1).transpose(1, 2).contiguous()
    inputs["k_cache"], inputs["v_cache"] = both.transpose(1, 2).chunk(2, -1)
    check(inputs)


@pytest.mark.parametrize(
    "batch",
    [
        [(1, 1500)],
        [(40, 1300)],
        [(40, 2400), (1, 2600)],  # both queues have partials
        pytest.param([(1, 60000)], marks=gpu),
        pytest.param([(128, 9000), (5, 20000), (1, 7)], marks=gpu),
        pytest.param([(1500, 1500)], marks=gpu),  # its first blocks have fewer tiles than splits
    ],
)
def test_long_sequences_are_split_and_give_the_same_bits_every_time(batch):
    inputs = make(batch, 2, 1)
    results = paged_attention(**inputs, return_lse=True)
    assert_matches_reference(results, inputs)
    for _ in range(20 if DEVICE.type == "cuda" else 0):
        assert torch.equal(paged_attention(**inputs), results[0])


@gpu
@pytest.mark.parametrize(
    ("head_dim", "cache_dtype"), [(64, None), (128, None), (256, None), (128, FP8_DTYPES[0])]
)
def test_short_items_in_a_row(head_dim, cache_dtype):
    """Each CTA takes many, with rows for one of its warpgroups or for both."""
    choose = random.Random(0)
    batch = [(choose.choice([0, 1, 1, 2, 33, 50, 70]), choose.randrange(200)) for _ in range(500)]
    check(make(batch, 8, 4, head_dim, dtype=torch.bfloat16, cache_dtype=cache_dtype))


@gpu
def test_a_batch_of_many_sequences():
    choose = random.Random(0)
    batch = [(choose.choice([0, 1, 1, 1, 2, 50]), choose.randrange(300)) for _ in range(700)]
    check(make([*batch, (1, 5000)]))


def test_a_sequence_after_many_empty_ones():
    check(make([(1, 3), *[(0, 0)] * 130, (40, 50), (1, 9)], 2, 1))


def options_for(names, heads=4):
    every = {
        "causal": False,
        "scale": -0.07,
        "window_left": 90,
        "softcap": 3.0,
        "alibi_slopes": torch.logspace(-1, -3, heads, device=DEVICE),
        "sinks": torch.randn(heads, device=DEVICE) + 4,
    }
    return {name: every[name] for name in names.split()}


@pytest.mark.parametrize(
    "names",
    [
        "causal scale",
        "window_left softcap alibi_slopes sinks",
        *(
            pytest.param(name, marks=gpu)
            for name in ("causal", "window_left", "softcap", "alibi_slopes", "sinks")
        ),
    ],
)
def test_options(names):
    check(make([*MIX, (2, 1500)] if DEVICE.type == "cuda" else MIX, padding=1), **options_for(names))


@gpu
@pytest.mark.parametrize("window", [0, 127, 1000, 5000, 10**12])
def test_windows_of_any_size(window):
    check(make([(1, 9000), (700, 7000), (300, 300)]), window_left=window)


def test_a_scale_of_zero_weighs_all_keys_alike():
    check(make([(5, 40)]), scale=0)


@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "head_dim"),
    [
        (torch.float16, FP8_DTYPES[0], 64),
        pytest.param(torch.float16, FP8_DTYPES[1], 80, marks=gpu),
        pytest.param(torch.bfloat16, FP8_DTYPES[0], 128, marks=gpu),
        pytest.param(torch.bfloat16, FP8_DTYPES[1], 256, marks=gpu),
    ],
)
def test_an_fp8_cache(dtype, cache_dtype, head_dim):
    inputs = make([(1, 1100), (40, 150)], head_dim=head_dim, dtype=dtype, cache_dtype=cache_dtype)
    inputs["block_tables"][1, 2] = -1
    check(inputs, k_scale=0.3, v_scale=torch.tensor(1.7, device=DEVICE))


@gpu
@pytest.mark.parametrize("head_dim", [128, 256])
@pytest.mark.parametrize("cache_dtype", [None, FP8_DTYPES[0]])
def test_repeated_calls_give_the_same_bits(cache_dtype, head_dim):
    """A race in shared memory may show in only one call of 400."""
    inputs = make([(1, 1100), (40, 150)], head_dim=head_dim, dtype=torch.bfloat16, cache_dtype=cache_dtype)
    results = torch.stack([paged_attention(**inputs) for _ in range(2000)])
    assert torch.equal(results, results[:1].expand_as(results))


@pytest.mark.parametrize("seed", range(12 if DEVICE.type == "cuda" else 2))
def test_random_shapes_and_strides(seed):
    choose = random.Random(seed)
    kv_heads, batch = choose.randint(1, 3), [(choose.randrange(30), choose.randrange(99)) for _ in range(3)]
    sizes = {"head_dim": choose.choice([1, 24, 64, 100]), "page_size": choose.choice([1, 5, 16, 32])}
    inputs = make(batch, kv_heads * choose.randint(1, 6), kv_heads, padding=2, **sizes)
    inputs = {
        name: x if x.is_floating_point() or choose.random() < 0.5 else x.long() for name, x in inputs.items()
    }
    moved = {
        name: scrambled(x, choose) if seed % 2 or name not in ("q", "k_cache", "v_cache") else x
        for name, x in inputs.items()
    }
    results = paged_attention(**moved, out=scrambled(inputs["q"], choose), return_lse=True)
    assert_matches_reference(results, inputs)


@gpu
def test_unaligned_tensors_after_aligned_ones():
    inputs = make(MIX)
    check(inputs)
    for name in ("q", "k_cache", "v_cache"):
        shifted = inputs[name].new_empty(inputs[name].numel() + 1)[1:].view_as(inputs[name])
        check(inputs | {name: shifted.copy_(inputs[name])})


@gpu
def test_tensors_of_over_2_to_the_31_elements():
    """The last rows equal themselves run alone. Only they and their pages are touched."""
    small = make([(100, 250)], 8, 8, 128)
    expected, pages = paged_attention(**small), len(small["k_cache"])
    cache = small["q"].new_empty((1 << 17) + 2 * pages, 8, 16, 128)
    cache[-2 * pages :] = torch.cat([small["k_cache"], small["v_cache"]])
    q = small["q"].new_empty((1 << 21) + 100, 8, 128)
    q[-100:] = small["q"]
    caches, table = (cache[:-pages], cache[pages:]), small["block_tables"] + (1 << 17)
    out = paged_attention(q, *caches, small["cu_seqlens_q"] + (1 << 21), small["seq_lens"], table)
    assert torch.equal(out[-100:], expected)
    assert not out[:: 1 << 10][:-1].any()


@gpu
def test_one_graph_serves_any_mix():
    batches = [
        [(1, 40), (1, 9), (0, 0)],
        [(200, 2000), (1, 1999), (55, 55)],
        [(0, 0), (0, 5), (0, 0)],
        [(1, 2000)] * 3,
    ]
    mixes = [make(batch, padding=256 - sum(queries for queries, _ in batch), width=125) for batch in batches]
    static = {name: tensor.clone() for name, tensor in mixes[0].items()}
    paged_attention(**static, return_lse=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = paged_attention(**static, return_lse=True)
    for inputs in mixes * 2:
        for name, tensor in inputs.items():
            static[name].copy_(tensor)
        graph.replay()
        assert_matches_reference(results, inputs)
