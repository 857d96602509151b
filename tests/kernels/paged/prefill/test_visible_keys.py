"""First keys, key masks and contiguous caches."""

import random
import re

import pytest
import torch

from kcli import references
from kcli.kernels import paged_attention
from kcli.kernels.paged.prefill import launch
from tests.kernels.paged.prefill.support import check, compiled_variants, counting, make, means, positions
from tests.support import DEVICE, scrambled

BOTH = [paged_attention, references.paged_attention]


def tensor(values):
    return torch.tensor(values, device=DEVICE)


def spoil(inputs, is_hidden):
    """NaN at those keys, [B, keys]."""
    table = inputs["block_tables"]
    for name in ("k_cache", "v_cache"):
        where = is_hidden.view(*table.shape, 1, -1, 1)
        inputs[name][table] = inputs[name][table].masked_fill(where, torch.nan)


@pytest.mark.parametrize("function", BOTH)
def test_no_key_before_the_first_is_seen(function):
    inputs = counting([(3, 20), (4, 4), (1, 5), (1, 5)])
    out = function(**inputs, first_keys=tensor([10, 2, -(2**40), 2**40]))
    assert means(out) == [13.5, 14, 14.5, 0, 0, 2, 2.5, 2, 0]


@pytest.mark.parametrize("function", BOTH)
def test_a_key_mask_hides_its_false_keys_and_those_beyond_it(function):
    key_mask = tensor([[False, True, False, True], [True, False, False, True]])
    assert means(function(**counting([(4, 4), (1, 9)]), key_mask=key_mask)) == [0, 1, 1, 2, 1.5]


@pytest.mark.parametrize("masked", [False, True])
def test_a_value_that_is_not_finite_spoils_only_the_queries_that_see_it(masked):
    inputs = counting([(5, 5)], page_size=5)
    inputs["v_cache"][0, 0, [0, 2, 4] if masked else [0, 4]] = torch.nan
    key_mask = tensor([[True, True, False, True, True]]) if masked else None
    out = paged_attention(**inputs, first_keys=tensor([1]), key_mask=key_mask)
    assert means(out[:4]) == [0, 1, 1 if masked else 1.5, 2]
    assert out[4].isnan().all()


@pytest.mark.parametrize("seed", range(24 if DEVICE.type == "cuda" else 4))
def test_random_first_keys_and_masks_over_paged_and_contiguous_caches(seed):
    rng = random.Random(seed)
    longest = rng.choice([7, 150, 700, 5000] if DEVICE.type == "cuda" else [7, 150])
    lengths = [longest, *(rng.randint(1, longest) for _ in range(2))]
    batch = [(min(rng.choice([1, 30, 400]), length), length) for length in lengths]
    inputs = make(batch, page_size=16 if seed % 4 == 3 else longest + rng.choice([0, 3]))
    options = [{}, {"window_left": 90}, {"causal": False}][seed % 3]
    options["first_keys"] = tensor([rng.randrange(length) for length in lengths])
    is_hidden = positions(inputs).flatten() < options["first_keys"][:, None]
    if seed % 8 in (2, 7):
        options["key_mask"] = torch.rand(is_hidden.shape, device=DEVICE) < 0.7
        is_hidden |= ~options["key_mask"]
    spoil(inputs, is_hidden)
    check(inputs, **options)


def test_any_strides():
    rng, inputs = random.Random(0), make([(9, 40), (1, 23)], page_size=40)
    inputs |= {"first_keys": tensor([3, 11]), "key_mask": torch.rand(2, 37, device=DEVICE) < 0.7}
    check({name: scrambled(value, rng) for name, value in inputs.items()})


@pytest.mark.gpu
def test_a_growing_contiguous_cache_compiles_nothing(kernel):
    counts = set()
    for length in (5, 1, 16, 17, 300):
        check(make([(1, length), (length, length)], page_size=length), first_keys=tensor([0, length // 2]))
        counts.add(compiled_variants(kernel))
    assert len(counts) == 1


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("first_keys", lambda first: first[:1], "first_keys has shape [1], but must be [2]"),
        ("first_keys", torch.Tensor.float, "first_keys has dtype torch.float32"),
        ("key_mask", lambda mask: mask[:1], "key_mask has shape [1, 20], but must be [2, keys]"),
        ("key_mask", torch.Tensor.long, "key_mask has dtype torch.int64, but must be torch.bool"),
    ],
)
def test_a_bad_argument_is_named_also_after_a_good_call(monkeypatch, name, change, message):
    monkeypatch.setattr(launch.Launch, "__call__", lambda *tensors, counts: None)
    inputs = make([(3, 20), (2, 9)]) | {"first_keys": tensor([0, 0]), "key_mask": tensor([[True] * 20] * 2)}
    paged_attention(**inputs)
    with pytest.raises(ValueError, match=re.escape(message)):
        paged_attention(**inputs | {name: change(inputs[name])})


@pytest.mark.parametrize(("name", "for_one"), [("first_keys", [0]), ("key_mask", [[True] * 20])])
def test_a_batch_that_outgrows_an_argument_is_refused(monkeypatch, name, for_one):
    monkeypatch.setattr(launch.Launch, "__call__", lambda *tensors, counts: None)
    inputs = make([(3, 20), (2, 9)]) | {name: tensor(for_one)}
    paged_attention(**inputs | {n: inputs[n][:-1] for n in ("cu_seqlens_q", "seq_lens", "block_tables")})
    with pytest.raises(ValueError, match=f"{name} has shape"):
        paged_attention(**inputs)
