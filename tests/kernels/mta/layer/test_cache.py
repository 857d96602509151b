"""Generation with an `MTACache`."""

from random import Random

import pytest
import torch

from kcli import references
from kcli.kernels import MTAAttention, MTACache, mta_attention
from kcli.plugins.mta.layer.case import WEIGHTS
from tests.kernels.mta.layer.support import exactly, ids_of, make, on_a_gpu
from tests.support import DEVICE, assert_right, scrambled


def tokens(tensors, start, end):
    return tensors | {name: tensors[name][:, :, start:end] for name in "qkv"}


def assert_last_rows(out, tensors):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        wanted = [references.mta_attention(**given) for given in (exactly(tensors), tensors)]
    assert_right([out], *([full[:, :, -out.shape[2] :]] for full in wanted))


@pytest.mark.parametrize(
    ("lengths", "capacity", "fields"),
    [
        ([3, 1], 23, dict(heads=2, kv_heads=1)),
        ([2, 0], 300, dict(heads=1, dtype="fp32")),
        ([2], 22, dict(heads=1, on=())),
        on_a_gpu([3000, 1, 0, 64, 700], 3020, dict(heads=16, head_dim=96, conv_size=(6, 11), dtype="bf16")),
        on_a_gpu([1500, 9], 40000, dict(heads=6, kv_heads=2, head_dim=40, conv_size=(16, 5), dtype="fp32")),
        on_a_gpu(
            [2000], 2020, dict(heads=16, head_dim=96, conv_size=(6, 11), dtype="bf16", pattern="offset")
        ),
        *(on_a_gpu([600, 250], 700, dict(heads=4, on=WEIGHTS[first::2])) for first in (0, 1)),
    ],
)
def test_steps_continue_prompts_of_different_lengths(workspace, lengths, capacity, fields):
    prompt, steps, random = max(lengths), 20 if DEVICE.type == "cuda" else 2, Random(0)
    workspace(random.choice([0, 1 << 30]), 384)
    tensors = make(prompt + steps, batch=len(lengths), **fields)
    doc_ids = ids_of(*([(-1, prompt - length), (0, length + steps)] for length in lengths))
    for name in "qkv":
        tensors[name] = scrambled(tensors[name].masked_fill(doc_ids[:, None, :, None] < 0, torch.nan), random)
    cache = MTACache(capacity)
    outs = [mta_attention(**tokens(tensors, 0, prompt), doc_ids=doc_ids[:, :prompt], cache=cache)]
    for sequence, length in enumerate(lengths):
        cache.tensors.k[sequence, :, length:] = cache.tensors.v[sequence, :, length:] = torch.nan
    outs += [
        mta_attention(**tokens(tensors, at, at + 1), cache=cache) for at in range(prompt, prompt + steps)
    ]
    assert cache.lengths.tolist() == [length + steps for length in lengths]
    for out in (torch.cat(outs, 2), torch.cat(outs[1:], 2)):
        assert_last_rows(out, tensors | {"doc_ids": doc_ids})


def test_a_long_sequences_keys_are_split():
    tensors, cache = make(301, 1, queries=301, on=("pre_mix",), dtype="fp32"), MTACache(301)
    prompt = tokens(tensors, 0, 300)
    cache.fill(cache.tensors_for(prompt["q"], prompt["k"], 0), prompt["q"], prompt["k"], prompt["v"], None)
    assert_last_rows(mta_attention(**tokens(tensors, 300, 301), cache=cache), tensors)


def test_the_last_document_goes_on_past_padding_on_its_right():
    tensors, cache = make(6, 1, dtype="fp32"), MTACache(3)
    mta_attention(**tokens(tensors, 0, 5), doc_ids=ids_of([(0, 2), (1, 2), (-1, 1)]), cache=cache)
    out = mta_attention(**tokens(tensors, 5, 6), cache=cache)
    assert_last_rows(out, tensors | {name: tensors[name][:, :, [2, 3, 5]] for name in "qkv"})


def test_tokens_may_come_one_or_several_at_a_time_and_again_after_a_reset():
    tensors, cache = make(3, 1, dtype="fp32"), MTACache(3)
    for cut in (1, 2):
        outs = [mta_attention(**tokens(tensors, *span), cache=cache) for span in ((0, cut), (cut, 3))]
        assert_last_rows(torch.cat(outs, 2), tensors)
        cache.reset()


def test_the_module_steps_under_autocast_and_torch_compile():
    module, cache = MTAAttention(1, 16, conv_size=(2, 3), device=DEVICE), MTACache(4)
    tensors = make(4, 1, on=(), dtype="fp32")
    compiled = torch.compile(
        module, fullgraph=True, backend="inductor" if DEVICE.type == "cuda" else "aot_eager"
    )
    with torch.no_grad(), torch.autocast(DEVICE.type, torch.float16):
        outs = [module(**tokens(tensors, 0, 2), cache=cache)]
        outs += [compiled(**tokens(tensors, at, at + 1), cache=cache) for at in (2, 3)]
        torch.testing.assert_close(torch.cat(outs, 2), module(**tensors), rtol=2e-3, atol=2e-3)
        with pytest.raises(ValueError, match="would have 5 tokens"):
            module(**tokens(tensors, 0, 1), cache=cache)


def test_a_step_has_no_backward_pass():
    tensors = make(1, 1, on=())
    tensors["q"].requires_grad_()
    with pytest.raises(NotImplementedError, match="has no backward pass"):
        mta_attention(**tensors, cache=MTACache(1)).sum().backward()


@pytest.mark.gpu
def test_a_captured_step_serves_every_length_and_gives_nan_once_the_cache_is_full():
    tensors, cache = make(1500, 4, batch=2, conv_size=(6, 11)), MTACache(1500)
    new = tensors | {name: tensors[name][:, :, :1].clone() for name in "qkv"}
    mta_attention(**new, cache=cache)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = mta_attention(**new, cache=cache)
    cache.reset()
    doc_ids, outs = ids_of([(0, 1500)], [(-1, 1397), (0, 103)]), []
    mta_attention(**tokens(tensors, 0, 1400), doc_ids=doc_ids[:, :1400], cache=cache)
    for at in range(1400, 1500):
        for name in "qkv":
            new[name].copy_(tensors[name][:, :, at : at + 1])
        graph.replay()
        outs.append(out.clone())
    assert_last_rows(torch.cat(outs, 2), tensors | {"doc_ids": doc_ids})
    with pytest.raises(ValueError, match="would have 1501 tokens"):
        mta_attention(**new, cache=cache)
    graph.replay()
    assert out[0].isnan().all()
    assert out[1].isfinite().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: tokens(x, 0, 2), "would have 4 tokens, but the cache's capacity is 3"),
        (lambda x: tokens(x, 0, 2) | {"cache": MTACache(1)}, "would have 2 tokens"),
        (lambda x: {"doc_ids": ids_of([(0, 1)])}, "doc_ids come only with the prompts"),
        (lambda x: {"k": x["k"], "v": x["v"]}, "q has 1 positions and k 2"),
        (lambda x: {"pre_conv": x["q"][:, :, :, :3]}, "give each layer a cache of its own"),
        (lambda x: {name: x[name][:, :, :1].float() for name in "qkv"}, "q, for this cache, has dtype"),
        (lambda x: {name: x[name][[0, 0], :, :1] for name in "qkv"}, r"must be \[1, 1, tokens, 16\]"),
        (lambda x: {"cache": MTACache(0)}, "capacity is 0"),
        (lambda x: {"cache": MTACache(1 << 21)}, "capacity is 2,097,152"),
        (lambda x: {"cache": ()}, "cache is a tuple"),
    ],
)
def test_a_mistake_is_named_and_leaves_the_cache_alone(change, message):
    tensors, cache = make(2, 1, on=()), MTACache(3)
    mta_attention(**tensors, cache=cache)
    with pytest.raises((TypeError, ValueError), match=message):
        mta_attention(**tokens(tensors, 0, 1) | {"cache": cache} | change(tensors))
    assert cache.lengths.tolist() == [2]
