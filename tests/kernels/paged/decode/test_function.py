import math
import random
import re

import pytest
import torch

from kcli.api import slice_of_wider
from kcli.kernels import append_kv, paged_decode
from kcli.kernels.paged.decode.kernel import decode_kernel
from tests.kernels.paged.support import assert_matches_reference, check, make
from tests.support import DEVICE, DTYPES, scrambled


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("seed", range(8))
def test_random_shapes_and_strides(seed, dtype):
    rng = random.Random(seed)
    kv_heads, group = rng.choice((1, 2, 3)), rng.choice((1, 2, 5, 7, 16, 17, 70))
    lengths = [rng.randint(0, 300) for _ in range(rng.randint(1, 3))]
    inputs = make(lengths, kv_heads * group, kv_heads, rng.randint(16, 256), rng.randint(1, 70), dtype)
    for name in ("seq_lens", "block_tables"):
        inputs[name] = inputs[name].to(rng.choice((torch.int32, torch.int64)))
    inputs = {name: scrambled(tensor, rng) for name, tensor in inputs.items()}
    out, scale = scrambled(torch.full_like(inputs["q"], torch.nan), rng), rng.choice((None, 0.05))
    results = paged_decode(**inputs, scale=scale, return_lse=True, out=out)
    assert results[0] is out
    assert_matches_reference(results, inputs, scale=scale)


@pytest.mark.parametrize(("head_dim", "group"), [(80, 5), (96, 7), (192, 1)])
def test_odd_head_sizes_and_groups(head_dim, group):
    check(make([150, 33], 2 * group, 2, head_dim))


@pytest.mark.parametrize("garbage", [torch.nan, torch.inf])
def test_memory_without_a_token_has_no_effect(garbage):
    inputs = make([17], width=3)
    first, second, unused = inputs["block_tables"][0].tolist()
    results = []
    for filler in (0, garbage):
        for cache in (inputs["k_cache"], inputs["v_cache"]):
            cache[second, :, 1:] = cache[unused] = filler
        results.append(paged_decode(**inputs))
    assert inputs["k_cache"][first].isfinite().all()
    assert torch.equal(*results)


@pytest.mark.parametrize("padding", [-1, 2**30])
def test_a_wider_table_changes_nothing(padding):
    inputs = make([65])
    wide = torch.nn.functional.pad(inputs["block_tables"], (0, 60), value=padding)
    results = paged_decode(**inputs | {"block_tables": wide}, return_lse=True)
    assert_matches_reference(results, inputs)
    assert inputs["block_tables"].shape[1] == 5
    assert all(map(torch.equal, results, paged_decode(**inputs, return_lse=True)))


@pytest.mark.parametrize("cache_dtype", [torch.float16, torch.float8_e4m3fn])
def test_slices_of_wider_tensors_act_as_their_copies(cache_dtype):
    inputs = make([70, 9], cache_dtype=cache_dtype)
    margins = {"q": 3, "k_cache": 16, "v_cache": 1}
    sliced = {name: slice_of_wider(inputs[name], margin) for name, margin in margins.items()}
    assert sliced["k_cache"].stride() != sliced["v_cache"].stride()
    assert_matches_reference(paged_decode(**inputs | sliced, return_lse=True), inputs)


def test_pages_outside_the_cache_and_tokens_beyond_the_table_are_invisible():
    inputs = make([64, 64, 64, 64])
    inputs["block_tables"] = inputs["block_tables"].long()
    inputs["block_tables"][0, :3] = torch.tensor([-1, 16, 2**32])
    inputs["block_tables"][1] = -1
    inputs["seq_lens"] = torch.tensor([64, 64, 2**32 + 5, -3], device=DEVICE)
    check(inputs)


def test_a_zero_query_gives_the_mean_of_the_values():
    inputs = make([10], page_size=16)
    inputs["q"].zero_()
    inputs["v_cache"][:] = torch.arange(16, device=DEVICE)[:, None]
    out, lse = paged_decode(**inputs, return_lse=True)
    assert (out == 4.5).all()
    torch.testing.assert_close(lse, torch.full_like(lse, math.log(10)))


def test_scale_zero_is_not_the_default_scale():
    check(make([40]), scale=0.0)


def test_a_cache_without_pages():
    inputs = make([0, 5])
    inputs |= {name: inputs[name][:0] for name in ("k_cache", "v_cache")}
    check(inputs)
    check(inputs | {"block_tables": inputs["block_tables"][:, :0]})


def test_an_empty_batch():
    inputs = make([5])
    empty = {name: inputs[name][:0] for name in ("q", "seq_lens", "block_tables")}
    out, lse = paged_decode(**inputs | empty, return_lse=True)
    assert (out.shape, lse.shape) == ((0, 4, 32), (4, 0))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("q", lambda q: q[:, :3], "k_cache has 2 heads, which does not divide q's 3"),
        ("q", lambda q: q[0], "q has shape [4, 32], but must be [batch, heads, head_dim]"),
        ("q", lambda q: q.double(), "q has dtype torch.float64"),
        (
            "k_cache",
            lambda k: k[..., :16],
            "k_cache has shape [2, 2, 16, 16], but must be [pages, kv_heads, page",
        ),
        ("k_cache", lambda k: k.float(), "k_cache has dtype torch.float32, but must be torch.float16"),
        ("v_cache", lambda v: v[:1], "v_cache has shape [1, 2, 16, 32], but must be [2, 2, 16, v_head_dim]"),
        ("v_cache", lambda v: v.to("meta"), "v_cache is on meta"),
        ("seq_lens", lambda n: n[:1], "seq_lens has shape [1], but must be [2]"),
        ("seq_lens", lambda n: n.tolist(), "seq_lens is a list"),
        ("block_tables", lambda t: t.float(), "block_tables has dtype torch.float32"),
        ("out", lambda out: out.float(), "out has dtype torch.float32"),
        ("out", lambda out: out[:1].expand_as(out), "out is an expanded view"),
    ],
)
def test_bad_arguments_are_named_before_anything_is_written(name, change, message):
    inputs = make([5, 9])
    inputs["out"] = out = torch.zeros_like(inputs["q"])
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        paged_decode(**inputs | {name: change(inputs[name])})
    assert not out.any()


@pytest.mark.gpu
def test_a_captured_graph_follows_new_lengths():
    inputs = make([1000] * 4)
    paged_decode(**inputs, return_lse=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = paged_decode(**inputs, return_lse=True)
    for lengths in ([5, 9, 33, 0], [1000, 1, 512, 513]):
        inputs["seq_lens"].copy_(torch.tensor(lengths))
        graph.replay()
        assert_matches_reference(results, inputs)
        inputs["block_tables"].copy_(inputs["block_tables"].roll(1, 0))


@pytest.mark.gpu
def test_two_streams_do_not_disturb_each_other():
    calls = [(make([8000, 3000]), torch.cuda.Stream()) for _ in range(2)]
    expected = [paged_decode(**inputs) for inputs, _ in calls]
    torch.cuda.synchronize()
    results = []
    for inputs, stream in calls * 20:
        with torch.cuda.stream(stream):
            results.append(paged_decode(**inputs))
    torch.cuda.synchronize()
    assert all(map(torch.equal, results, expected * 20))


@pytest.mark.gpu
def test_a_cache_beyond_32_bit_offsets():
    inputs = make([100], head_dim=128)
    pages = 2**31 // inputs["k_cache"][0].numel() + 7
    cache = torch.empty(pages, 2, 16, 128, dtype=torch.float16, device=DEVICE)
    cache[-7:] = inputs["v_cache"] = inputs["k_cache"]
    moved = {"k_cache": cache, "v_cache": cache, "block_tables": inputs["block_tables"] + (pages - 7)}
    assert torch.equal(paged_decode(**inputs | moved), paged_decode(**inputs))

    new = torch.ones_like(inputs["q"][:, :2])
    append_kv(new, new, cache, cache, inputs["seq_lens"], moved["block_tables"])
    assert (cache[moved["block_tables"][0, -1], :, 99 % 16] == 1).all()


@pytest.mark.gpu
def test_more_sequences_than_a_grid_axis_holds():
    inputs = make([1] * 65536, heads=2)
    assert torch.equal(paged_decode(**inputs), inputs["v_cache"][inputs["block_tables"][:, 0], :, 0])


@pytest.mark.gpu
def test_changing_batches_and_lengths_stop_compiling():
    def variants():
        return len(decode_kernel.device_caches[0][0])

    rng, counts = random.Random(0), [variants()]
    for _ in range(200):
        lengths = [rng.randint(1, 900) for _ in range(rng.randint(1, 150))]
        paged_decode(**make(lengths, head_dim=48, width=rng.randint(57, 90)))
        counts.append(variants())
    assert 0 < counts[-1] - counts[0] <= 3
    assert counts[100] == counts[-1]
