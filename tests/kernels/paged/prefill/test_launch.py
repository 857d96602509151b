import re

import pytest
import torch
import triton

from kcli import references
from kcli.kernels import paged_attention
from kcli.kernels.paged.prefill import checks, launch
from kcli.kernels.runtime.device import is_hopper
from tests.kernels.paged.prefill.support import check, compiled_variants, make
from tests.support import DEVICE


@pytest.fixture
def launched(monkeypatch):
    """The name of the kernel, for each launch that goes through Triton's dispatch."""
    names, run = [], triton.JITFunction.run

    def record(self, *args, **kwargs):
        names.append(self.__name__)
        return run(self, *args, **kwargs)

    monkeypatch.setattr(triton.JITFunction, "run", record)
    return names


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "suits_gluon"),
    [
        ({}, True),
        ({"page_size": 48, "head_dim": 80}, True),
        ({"page_size": 1}, False),
        ({"dtype": torch.float32}, False),
    ],
)
def test_the_kernel_chooses_itself(kernel, launched, sizes, suits_gluon):
    paged_attention(**make([(5, 20)], width=91, **sizes))
    uses_gluon = suits_gluon and kernel == "gluon" and is_hopper(DEVICE)
    assert launched == ["hopper_prefill_kernel" if uses_gluon else "prefill_kernel"]


@pytest.mark.gpu
def test_new_numbers_of_tokens_and_sequences_prepare_nothing(launched):
    inputs = make([(7, 90)] * 20, width=93)
    for batch in range(1, 21):
        sizes = {"q": 7 * batch, "cu_seqlens_q": batch + 1, "seq_lens": batch, "block_tables": batch}
        check(inputs | {name: inputs[name][:size] for name, size in sizes.items()})
    assert len(launched) == 1


@pytest.mark.gpu
def test_table_widths_and_cache_sizes_compile_nothing(kernel):
    counts = set()
    for size in (1, 2, 16, 17):
        paged_attention(**make([(1, 9)] * size, width=max(size, 2)), window_left=size)
        counts.add(compiled_variants(kernel))
    assert len(counts) == 1


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("q", lambda q: q[None], "q has shape [1, 5, 4, 64], but must be [tokens, heads, head_dim]"),
        ("q", lambda q: q[:, :3], "k_cache has 2 heads, which does not divide q's 3"),
        ("q", torch.Tensor.float, "k_cache has dtype torch.float16, but must be torch.float32"),
        ("cu_seqlens_q", lambda starts: starts[1:], "cu_seqlens_q has shape [2], but must be [3]"),
        ("cu_seqlens_q", torch.Tensor.tolist, "cu_seqlens_q is a list, but must be a tensor"),
        ("cu_seqlens_q", torch.Tensor.float, "cu_seqlens_q has dtype torch.float32"),
        ("cu_seqlens_q", lambda starts: starts.to("meta"), "cu_seqlens_q is on meta"),
        ("seq_lens", lambda lengths: lengths[0], "seq_lens has shape [], but must be [batch]"),
        ("block_tables", lambda table: table[:1], "block_tables has shape [1, 2], but must be [2, width]"),
        ("out", lambda out: out[:4], "out has shape [4, 4, 64], but must be [5, 4, 64]"),
        ("out", lambda out: out[:1].expand(5, -1, -1), "out is an expanded view"),
        ("causal", lambda _: 1, "causal is 1, but must be True or False"),
        ("window_left", lambda _: 3, "window_left cannot go with causal=False"),
        ("alibi_slopes", lambda _: torch.ones(4, device=DEVICE), "alibi_slopes cannot go with causal=False"),
        ("k_scale", lambda _: 2.0, "k_scale is for an fp8 cache"),
    ],
)
def test_a_bad_argument_is_named_also_after_a_good_call(monkeypatch, name, change, message):
    monkeypatch.setattr(launch.Launch, "__call__", lambda *tensors, counts: None)
    inputs = make([(3, 20), (2, 9)])
    inputs |= {"out": torch.empty_like(inputs["q"]), "causal": False}
    paged_attention(**inputs)
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        paged_attention(**inputs | {name: change(inputs.get(name))})


def test_the_reference_refuses_a_window_without_causality():
    with pytest.raises(ValueError, match="cannot go with causal=False"):
        references.paged_attention(**make([(1, 1)]), causal=False, window_left=1)


def test_sizes_past_the_counters_are_refused():
    inputs = make([(1, 1)])
    max_tokens, max_batch = checks.limits(inputs["q"], inputs["k_cache"])
    with pytest.raises(
        ValueError, match="q has 33554433 tokens, but with 4 heads it may have at most 33554432"
    ):
        too_long = inputs["q"].to("meta").expand(max_tokens + 1, -1, -1)
        paged_attention(**{name: tensor.to("meta") for name, tensor in inputs.items()} | {"q": too_long})
    many = {
        name: inputs[name].expand(max_batch + 1, *inputs[name].shape[1:])
        for name in ("seq_lens", "block_tables")
    }
    with pytest.raises(ValueError, match="seq_lens has 2097153 sequences, but may have at most 2097152"):
        paged_attention(**inputs | many | {"cu_seqlens_q": inputs["seq_lens"].expand(max_batch + 2)})
