"""What the host cannot see: NaN in the caches, and nonsense in the starts, lengths and tables."""

import random

import pytest
import torch

from kcli import references
from kcli.core import interpreter
from kcli.kernels import paged_attention
from tests.kernels.paged.prefill.support import check, make
from tests.support import DEVICE


@pytest.mark.parametrize("window", [None, 20])
def test_nan_in_unused_slots_changes_no_bit(window):
    inputs = make([(1, 37), (9, 150), (70, 70)])
    if window:  # the second sequence's first query is at 141
        table = inputs["block_tables"][1]
        for cache in (inputs["k_cache"], inputs["v_cache"]):
            cache[table[:7]] = cache[table[7], :, :9] = torch.nan
    zeroed = inputs | {name: inputs[name].nan_to_num() for name in ("k_cache", "v_cache")}
    assert torch.equal(*(paged_attention(**x, window_left=window) for x in (inputs, zeroed)))


@pytest.mark.parametrize(
    ("length", "value", "cache_dtype"),
    [
        (40, torch.inf, torch.float16),
        pytest.param(40, torch.nan, torch.float8_e4m3fn, marks=pytest.mark.gpu),
        pytest.param(3000, torch.nan, torch.float16, marks=pytest.mark.gpu),
    ],
)
def test_a_bad_value_spoils_only_the_queries_that_see_it(length, value, cache_dtype):
    """One value is a later query's. The other has left the window of all but the first query."""
    inputs = make([(4, length), (2, 20)], cache_dtype=cache_dtype)
    expected, values = paged_attention(**inputs, window_left=length - 9), inputs["v_cache"].float()
    for position, channel, tokens in ((length - 2, 3, [2, 3]), (5, 8, [0])):
        values[inputs["block_tables"][0, position // 16], 1, position % 16, channel] = value
        expected[tokens, 2:, channel] = torch.nan
    out = paged_attention(**inputs | {"v_cache": values.to(cache_dtype)}, window_left=length - 9)
    torch.testing.assert_close(
        out.where(out.isfinite(), torch.nan), expected, rtol=1e-3, atol=1e-3, equal_nan=True
    )


def test_a_bad_key_spoils_only_the_queries_that_see_it():
    inputs = make([(4, 40)])
    expected = paged_attention(**inputs)
    inputs["k_cache"][inputs["block_tables"][0, 2], 1, 6, 0] = expected[2:, 2:] = torch.nan
    torch.testing.assert_close(paged_attention(**inputs), expected, rtol=0, atol=0, equal_nan=True)


def test_a_bad_value_is_also_hidden_from_rows_beside_bad_queries():
    inputs = make([(16, 16)], 1, 1)
    inputs["q"][:8] = torch.nan
    expected = paged_attention(**inputs)
    inputs["v_cache"][inputs["block_tables"][0, 0], 0, 15, 3] = expected[15, 0, 3] = torch.nan
    torch.testing.assert_close(paged_attention(**inputs), expected, rtol=1e-3, atol=1e-3, equal_nan=True)


@pytest.mark.gpu
def test_a_sequence_of_nan_spoils_no_other():
    """Not even the next that its CTA takes."""
    inputs = make([(40, 48), (40, 200)] * 300)
    expected = paged_attention(**inputs).view(300, 80, -1)
    inputs["q"].view(300, 80, -1)[:, :40] = expected[:, :40] = torch.nan
    inputs["v_cache"][inputs["block_tables"][::2, :3]] = torch.nan
    torch.testing.assert_close(
        paged_attention(**inputs).view_as(expected), expected, rtol=0, atol=0, equal_nan=True
    )


def test_pages_outside_the_cache_are_not_seen():
    inputs = make([(1, 700), (40, 300), (3, 10)])
    table = inputs["block_tables"] = inputs["block_tables"].long()
    table[:2, 1], table[:2, 5], table[:2, 18], table[2, 0] = -1, len(inputs["k_cache"]), 1 << 32, -7
    check(inputs)


@pytest.mark.parametrize("causal", [True, False])
def test_lengths_outside_the_table(causal):
    inputs = make([(3, 48), (3, 48), (3, 48), (3, 48)])
    inputs["seq_lens"] = torch.tensor([-5, 49, 1 << 40, 2], device=DEVICE)
    check(inputs, causal=causal)


@pytest.mark.parametrize(
    "starts", [[2, 5, 7], [0, 4, 99], [-3, 2, 9], [0, 9, 4], [9, 0, 9], [0, 1 << 40, 1 << 41]]
)
def test_odd_starts_are_clamped_and_decreasing_ones_give_zeros(starts):
    inputs = make([(4, 20), (5, 30)]) | {"cu_seqlens_q": torch.tensor(starts, device=DEVICE)}
    check(inputs)
    assert references.paged_attention(**inputs).any() == (starts == sorted(starts))


@pytest.mark.parametrize("seed", range(30 if DEVICE.type == "cuda" else 3))
def test_nonsense_stays_inside_the_tensors(seed):
    """On a CPU the interpreter checks every access. On a GPU, run this under compute-sanitizer too."""
    choose, inputs = random.Random(seed), make([(4, 32), (30, 32), (1, 32)])
    values = [-(1 << 31), -1, 0, 1, 3, 17, 35, 36, 1 << 30, (1 << 31) - 1]
    for name in ("cu_seqlens_q", "seq_lens", "block_tables"):
        drawn = choose.choices(values, k=inputs[name].numel())
        inputs[name].view(-1).copy_(torch.tensor(sorted(drawn) if seed % 3 else drawn))
    padded = torch.full((3, *inputs["q"].shape), torch.nan, dtype=torch.float16, device=DEVICE)
    with interpreter.strict():
        paged_attention(**inputs, window_left=choose.choice([None, 5, 1 << 31]), out=padded[1])
    assert padded[1].isfinite().all()
    assert padded[::2].isnan().all()


def test_empty_tensors():
    inputs = make([(2, 20)])
    assert paged_attention(**inputs | {"q": inputs["q"][:0]}).shape == (0, 4, 64)
    no_sequence = {name: inputs[name][:-1] for name in ("cu_seqlens_q", "seq_lens", "block_tables")}
    no_page = {name: inputs[name][:0] for name in ("k_cache", "v_cache")}
    for change in (no_sequence, no_page, {"block_tables": inputs["block_tables"][:, :0]}):
        assert not paged_attention(**inputs | change).any()
