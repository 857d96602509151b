"""A row's bits depend only on its own query, keys and options."""

import itertools
import random

import numpy as np
import pytest
import torch

from kcli.kernels import paged_attention, paged_decode
from kcli.kernels.paged.prefill.config import PrefillConfig
from kcli.kernels.runtime.config import override
from tests.kernels.paged.prefill.support import assert_matches_reference, make
from tests.kernels.paged.support import FP8_DTYPES
from tests.support import DEVICE, scrambled

gpu = pytest.mark.gpu
ON_GPU = DEVICE.type == "cuda"
HEADS = torch.linspace(0.001, 0.01, 8, device=DEVICE)
SCENARIOS = {
    "plain": ({}, {}),
    "options": (
        {"cache_dtype": FP8_DTYPES[0]},
        {"softcap": 9.0, "alibi_slopes": HEADS, "sinks": HEADS * 500, "k_scale": 0.7, "v_scale": 0.3},
    ),
    "window": ({"head_dim": 128, "page_size": 48}, {"window_left": 300}),
    "bf16": ({"dtype": torch.bfloat16, "head_dim": 192, "v_head_dim": 128}, {}),
    "fp32": ({"dtype": torch.float32, "page_size": 5}, {}),
    "wide": ({"head_dim": 512}, {}),
}


@pytest.fixture(autouse=True)
def rows_alike_in_the_interpreter(monkeypatch):
    """Its products go to BLAS, which sums some rows in another order. Tensor cores do not."""
    monkeypatch.setattr(
        np, "matmul", lambda a, b, dtype: np.einsum("ik,kj", a.astype(dtype), b.astype(dtype))
    )


def invariant(inputs, **options):
    return paged_attention(**inputs, **options, batch_invariant=True, return_lse=True)


def rearranged(whole, chunks):
    """Chunks (sequence, first query, end query) as a batch on other pages, and their rows in `whole`."""
    starts, lengths = whole["cu_seqlens_q"].tolist(), whole["seq_lens"].tolist()
    rows = [starts[sequence] + query for sequence, first, end in chunks for query in range(first, end)]
    order, new = torch.randperm(len(whole["k_cache"]), device=DEVICE), whole["seq_lens"].new_tensor
    return rows, {
        "q": whole["q"][rows],
        "k_cache": whole["k_cache"][order],
        "v_cache": whole["v_cache"][order],
        "cu_seqlens_q": new([0, *itertools.accumulate(end - first for _, first, end in chunks)]),
        "seq_lens": new([lengths[s] - (starts[s + 1] - starts[s]) + end for s, _, end in chunks]),
        "block_tables": order.argsort().int()[whole["block_tables"][[s for s, _, _ in chunks]]],
    }


def assert_invariant(batch, rng, rounds, sizes, options, most_chunks):
    whole = make(batch, 8, **{"kv_heads": 2 if ON_GPU else 1} | sizes)
    out, lse = invariant(whole, **options)
    assert_matches_reference((out, lse), whole, **options)
    for count in itertools.islice(itertools.cycle([1, 3, most_chunks]), rounds):
        chunks = []
        for sequence in rng.choices(range(len(batch)), k=count):
            end = rng.randint(1, batch[sequence][0])
            chunks.append((sequence, end - rng.choice([1, 1, rng.randint(1, end)]), end))
        rows, inputs = rearranged(whole, chunks)
        assert all(map(torch.equal, invariant(inputs, **options), (out[rows], lse[:, rows]))), chunks


@pytest.mark.parametrize(
    "scenario", [name if index < 3 else pytest.param(name, marks=gpu) for index, name in enumerate(SCENARIOS)]
)
def test_random_batches_orders_pages_and_chunks(scenario):
    batch = [(700, 700), (40, 2570), (300, 5000), (3, 9)] if ON_GPU else [(20, 520), (18, 260), (3, 9)]
    with override(PrefillConfig, segment_keys=256):
        assert_invariant(
            batch, random.Random(scenario), 30 if ON_GPU else 3, *SCENARIOS[scenario], 40 if ON_GPU else 5
        )


@gpu
def test_long_sequences_with_the_default_segments():
    batch = [(5000, 5000), (100, 8250), (600, 70_000)]
    assert_invariant(batch, random.Random(0), 30, {"head_dim": 128}, {}, 200)


def test_the_default_is_not_invariant():
    whole = make([(1, 1500), (1, 400_000 if ON_GPU else 4000)], 16, 1)
    rows, alone = rearranged(whole, [(0, 0, 1)])
    assert not torch.equal(paged_attention(**alone), paged_attention(**whole)[rows])
    assert torch.equal(invariant(alone)[0], invariant(whole)[0][rows])


@pytest.mark.parametrize("tokens", [1, 3])
def test_decoding_gives_the_same_bits_wherever_q_lies(tokens):
    inputs, rng = make([(tokens, 300), (tokens, 2), (tokens, 70)], 8), random.Random(tokens)
    out, lse = invariant(inputs)
    q = scrambled(inputs.pop("q").unflatten(0, (3, tokens)).squeeze(1), rng)
    del inputs["cu_seqlens_q"]
    found = paged_decode(
        q, **inputs, batch_invariant=True, return_lse=True, out=scrambled(torch.empty_like(q), rng)
    )
    assert torch.equal(found[0].flatten(0, -3), out)
    assert torch.equal(found[1], lse)
