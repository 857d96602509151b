"""How the decoder divides its tiles among CTAs, and combines the splits."""

import collections
import random

import pytest
import torch
import triton.language as tl

from kcli.kernels import paged_decode
from kcli.kernels.paged.decode import kernel
from kcli.kernels.paged.decode.config import DecodeConfig
from kcli.kernels.runtime.config import override
from kcli.kernels.runtime.launch import Launch
from tests.kernels.paged.support import assert_matches_reference, check, make


def tiles_by_cta(monkeypatch, inputs, **options):
    """Only the interpreter can be watched like this."""
    counts, locate_tile = collections.Counter(), kernel.locate_tile

    def counting(*arguments):
        counts[int(tl.program_id(1).handle.data[0])] += 1
        return locate_tile(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(kernel, "locate_tile", counting)
        check(inputs, **options)
    return list(counts.values())


@pytest.mark.no_gpu
@pytest.mark.parametrize("lengths", [[192] * 4, [672, 1, 32, 20], [5, 30, 1, 660]])
def test_ctas_get_equal_numbers_of_real_tiles(monkeypatch, lengths):
    inputs = make(lengths, 1, 1, 128, width=200)  # tiles of 32 keys
    assert tiles_by_cta(monkeypatch, inputs) == [3] * 8


@pytest.mark.no_gpu
def test_tiles_before_the_window_are_skipped(monkeypatch):
    assert sum(tiles_by_cta(monkeypatch, make([3200], 1, 1, 128), window_left=63)) == 2


def test_many_splits_are_combined_in_a_tree_and_no_counter_stays_open(monkeypatch):
    """An open counter would let a later call, which may get the same memory, count too early."""
    workspaces, launch = [], Launch.__call__

    def keeping_the_workspace(self, *tensors):
        workspaces.append(tensors[-1].fill_(torch.nan))
        launch(self, *tensors)

    monkeypatch.setattr(Launch, "__call__", keeping_the_workspace)
    with override(DecodeConfig, ctas=48):
        check(make([40, 1330, 70], 16, 1, 256))  # the long sequence takes two nodes of the tree
    assert not workspaces[0].view(torch.int64)[:48].any()


def test_a_batch_that_is_scheduled_in_several_blocks():
    with override(DecodeConfig, block_batch=4):
        check(make([3, 0, 600, 5, 1, 70, 9, 2, 520], 1, 1, 24))


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "heads", "kv_heads"), [(3, 16, 1), (40, 32, 8), (600, 8, 2)])
def test_one_graph_serves_any_mix_of_lengths_with_steady_bits(batch, heads, kv_heads):
    rng, longest = random.Random(0), 60_000 // batch
    inputs = make([longest] * batch, heads, kv_heads, 128)
    paged_decode(**inputs, return_lse=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = paged_decode(**inputs, return_lse=True)
    for _ in range(10):
        lengths = [rng.randint(0, rng.choice((1, 40, longest))) for _ in range(batch)]
        inputs["seq_lens"].copy_(torch.tensor(lengths))
        expected = paged_decode(**inputs, return_lse=True)
        assert_matches_reference(expected, inputs)
        for _ in range(20):
            graph.replay()
            assert all(map(torch.equal, results, expected))
