import random
import re

import pytest
import torch

from kcli.kernels import paged_decode, shared_prefix_decode
from kcli.kernels.paged.prefix.kernel import prefix_split_kernel
from tests.kernels.paged.support import assert_matches_reference, make
from tests.support import DEVICE, DTYPES, scrambled


def sharing(prefix_len, lengths, *shape, **options):
    inputs = make(lengths, *shape, **options)
    pages = prefix_len // inputs["k_cache"].shape[2]
    inputs["block_tables"][1:, :pages] = inputs["block_tables"][0, :pages]
    return inputs


def check(inputs, prefix_len, **options):
    results = shared_prefix_decode(**inputs, prefix_len=prefix_len, **options, return_lse=True)
    assert_matches_reference(results, inputs, **options)
    return results


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("seed", range(8))
def test_random_shapes_and_strides(seed, dtype):
    rng = random.Random(seed)
    kv_heads, group, page_size = rng.choice((1, 2)), rng.choice((1, 4, 7, 40)), rng.randint(1, 70)
    prefix_len = rng.randint(70, 400) // page_size * page_size
    lengths = [prefix_len + rng.randint(0, 150) for _ in range(rng.randint(2, 6))]
    inputs = sharing(prefix_len, lengths, kv_heads * group, kv_heads, rng.randint(16, 256), page_size, dtype)
    for name in ("seq_lens", "block_tables"):
        inputs[name] = inputs[name].to(rng.choice((torch.int32, torch.int64)))
    inputs = {name: scrambled(tensor, rng) for name, tensor in inputs.items()}
    check(inputs, prefix_len, scale=rng.choice((None, 0.05)))


@pytest.mark.parametrize(
    ("prefix_len", "lengths"), [(0, [5, 40]), (32, [32, 32]), (32, [50]), (16, [17, 900])]
)
def test_no_prefix_no_suffix_one_sequence_and_a_long_suffix(prefix_len, lengths):
    inputs = sharing(prefix_len, lengths)
    out, _ = check(inputs, prefix_len)
    assert torch.equal(shared_prefix_decode(*inputs.values(), prefix_len), out)


def test_an_empty_batch():
    inputs = make([40])
    inputs |= {name: inputs[name][:0] for name in ("q", "seq_lens", "block_tables")}
    out, lse = shared_prefix_decode(**inputs, prefix_len=16, return_lse=True)
    assert (out.shape, lse.shape) == ((0, 4, 32), (4, 0))


def test_sequences_that_end_inside_the_prefix_see_only_their_part():
    inputs = sharing(160, [0, 200, 1, 159, 160, 161, -3])
    out, lse = check(inputs, 160)
    assert not out[0].any()
    assert lse[:, 0].isneginf().all()


def test_only_row_0_names_the_prefix():
    inputs = sharing(160, [170, 200, 100])
    table = inputs["block_tables"].clone()
    table[1:, :10] = -1
    results = shared_prefix_decode(**inputs | {"block_tables": table}, prefix_len=160, return_lse=True)
    assert_matches_reference(results, inputs)


@pytest.mark.parametrize("column", [0, 131, 290, 599])
@pytest.mark.parametrize("page", [-1, 2**30])
def test_a_prefix_page_outside_the_cache_is_invisible(column, page):
    inputs = sharing(600, [601, 605], 4, 4, 16, 1)
    inputs["block_tables"][:, column] = page
    inputs["q"].zero_()  # so that every visible key counts the same
    _, lse = check(inputs, 600)
    assert lse.exp().round().tolist() == [[600, 604]] * 4


def test_memory_without_a_token_has_no_effect():
    inputs = sharing(80, [81, 97], width=9)
    expected = shared_prefix_decode(**inputs, prefix_len=80)
    position = torch.arange(9 * 16, device=DEVICE).view(9, 16)
    unused = torch.ones(18, 16, dtype=torch.bool, device=DEVICE)
    unused[inputs["block_tables"]] = position >= inputs["seq_lens"][:, None, None]
    for name in ("k_cache", "v_cache"):
        inputs[name].masked_fill_(unused[:, None, :, None], torch.nan)
    assert torch.equal(shared_prefix_decode(**inputs, prefix_len=80), expected)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"prefix_len": 20}, "prefix_len is 20, but must be a multiple of the page size, 16"),
        ({"prefix_len": -16}, "prefix_len is -16, but must be at least 0"),
        ({"prefix_len": 64}, "prefix_len is 64, but block_tables holds 48 tokens"),
        ({"prefix_len": 16.0}, "prefix_len is a float, but must be an int"),
        ({"prefix_len": torch.tensor(16)}, "prefix_len is a Tensor, but must be an int"),
        ({"seq_lens": torch.zeros(3, dtype=torch.int32)}, "seq_lens has shape [3], but must be [2]"),
    ],
)
def test_bad_arguments_are_named(changed, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        shared_prefix_decode(**make([40, 40]) | {"prefix_len": 16} | changed)


@pytest.mark.gpu
@pytest.mark.parametrize(("prefix_len", "suffix_len"), [(16384, 1), (128, 3000)])
def test_overlapping_launches_keep_their_order(prefix_len, suffix_len):
    """Each call's queries are the last one's results, and either of its two halves may end first."""
    inputs = sharing(prefix_len, [prefix_len + suffix_len] * 40, 8, 2, 128)

    def chain(between):
        q = inputs["q"]
        for _ in range(20):
            q = shared_prefix_decode(**inputs | {"q": q}, prefix_len=prefix_len, scale=10)
            between()
        return q

    expected = chain(torch.cuda.synchronize)
    torch.cuda._sleep(100_000_000)  # so that the launches queue up
    assert torch.equal(chain(lambda: None), expected)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(lambda: None)
    graph.replay()
    assert torch.equal(result, expected)


@pytest.mark.gpu
def test_a_captured_graph_follows_new_lengths():
    inputs = sharing(512, [1000] * 4)
    check(inputs, 512)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = shared_prefix_decode(**inputs, prefix_len=512, return_lse=True)
    for lengths in ([513, 600, 512, 0], [1000, 1, 999, 700]):
        inputs["seq_lens"].copy_(torch.tensor(lengths))
        graph.replay()
        assert_matches_reference(results, inputs)


@pytest.mark.gpu
def test_more_sequences_than_a_grid_axis_holds():
    inputs = sharing(16, [20] * 70_000, 2, 1, 16, dtype=torch.float32)
    torch.testing.assert_close(shared_prefix_decode(**inputs, prefix_len=16), paged_decode(**inputs))


@pytest.mark.gpu
def test_changing_batches_and_prefixes_stop_compiling():
    rng, cache = random.Random(0), prefix_split_kernel.device_caches[0][0]
    counts = [len(cache)]
    for _ in range(200):
        prefix_len = 16 * rng.randint(1, 40)
        inputs = sharing(prefix_len, [prefix_len + rng.randint(1, 99)] * rng.randint(2, 70), head_dim=112)
        shared_prefix_decode(**inputs, prefix_len=prefix_len)
        counts.append(len(cache))
    assert 0 < counts[-1] - counts[0] <= 5
    assert counts[100] == counts[-1]
