"""The paged kernels and the merges under torch.compile."""

import itertools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from kcli import kernels
from tests.kernels.paged.prefill.support import make as make_mix
from tests.kernels.paged.support import make
from tests.support import DEVICE


@pytest.fixture
def backend():
    torch.compiler.reset()
    return CompileCounterWithBackend("inductor" if DEVICE.type == "cuda" else "aot_eager")


def step(q, kv_cache, seq_lens, block_tables, **scales):
    paged = *kv_cache, seq_lens, block_tables  # two views of one tensor, as servers keep them
    kernels.append_kv(q[..., :2, :] * 2, q[..., 2:, :], *paged, **scales)
    heads = torch.arange(4.0, device=q.device)
    return kernels.paged_decode(
        q, *paged, scale=0.2, window_left=20, softcap=9.0, alibi_slopes=heads / 8, sinks=heads, **scales,
        return_lse=True,
    )  # fmt: skip


@pytest.mark.parametrize(("tokens", "cache_dtype"), [(None, None), (2, torch.float8_e4m3fn)])
def test_one_whole_graph_serves_changing_batches(backend, tokens, cache_dtype):
    compiled = torch.compile(step, fullgraph=True, backend=backend)
    scales = {"k_scale": 0.5, "v_scale": torch.full((1,), 2.0, device=DEVICE)} if cache_dtype else {}
    for lengths in ([5, 20], [40, 9, 0], [3, 70, 1, 8, 2]):
        q, *caches, seq_lens, table = make(lengths, tokens=tokens, cache_dtype=cache_dtype).values()
        caches = [cache[torch.arange(32) % len(cache)] for cache in caches]  # a server's cache keeps its size
        results = []
        for function in (compiled, step):
            kv_cache = torch.stack(caches)
            results.append((*function(q, kv_cache, seq_lens, table, **scales), kv_cache.float()))
        assert all(map(torch.equal, *results))
        assert not torch.equal(results[0][2], torch.stack(caches).float())
    assert backend.frame_count == 2  # the first batch, and then any


def test_one_whole_graph_serves_changing_mixes(backend):
    def serve(q, kv_cache, slots, *paging):
        kernels.write_kv(q[:, :2] * 2, q[:, 2:], *kv_cache, slots)
        return kernels.paged_attention(q, *kv_cache, *paging, window_left=20, return_lse=True)

    compiled = torch.compile(serve, fullgraph=True, backend=backend)
    for batch in ([(5, 5), (1, 20)], [(1, 30), (9, 9), (0, 0)], [(2, 3), (1, 30), (7, 8), (3, 4), (1, 1)]):
        inputs = make_mix(batch, width=2)
        caches = [inputs[name][torch.arange(10) % len(inputs[name])] for name in ("k_cache", "v_cache")]
        slots = torch.arange(len(inputs["q"]), device=DEVICE) * 7
        paging = [inputs[name] for name in ("cu_seqlens_q", "seq_lens", "block_tables")]
        results = []
        for function in (compiled, serve):
            kv_cache = torch.stack(caches).nan_to_num()
            results.append((*function(inputs["q"], kv_cache, slots, *paging), kv_cache))
        assert all(map(torch.equal, *results))
    assert backend.frame_count == 2


def test_latent_and_batch_invariant_decoding_are_whole_graphs(backend):
    def decode(q, k_cache, v_cache, *paging):
        latent = kernels.mla_decode(q.split([24, 8], -1), k_cache[:, 0], *paging, scale=0.2, latent_dim=24)
        return latent, kernels.paged_decode(q, k_cache, v_cache, *paging, batch_invariant=True)

    compiled = torch.compile(decode, fullgraph=True, backend=backend)
    for lengths in ([5, 20], [40, 9, 0], [3, 70, 1, 8, 2]):
        inputs = make(lengths, v_head_dim=16).values()
        assert all(map(torch.equal, compiled(*inputs), decode(*inputs)))
    assert backend.frame_count == 2


def test_a_cache_that_grows_is_written_in_the_right_place(backend):
    def append(new, kv_cache, *paging):
        kernels.append_kv(*new, *kv_cache, *paging)

    compiled = torch.compile(append, fullgraph=True, backend=backend)
    for lengths in ([5, 20], [40, 9, 7]):
        q, *caches, seq_lens, table = make(lengths).values()
        got, expected = torch.stack(caches).nan_to_num(), torch.stack(caches).nan_to_num()
        compiled(q.split(2, 1), got, seq_lens, table)
        append(q.split(2, 1), expected, seq_lens, table)
        assert torch.equal(got, expected)


def test_a_cache_sliced_outside_the_graph_is_refused(backend):
    q, *caches, seq_lens, table = make([5, 20]).values()
    kv_cache = torch.stack(caches).nan_to_num()
    before = kv_cache.clone()
    compiled = torch.compile(kernels.append_kv, fullgraph=True, backend=backend)
    with pytest.raises(RuntimeError, match="v_cache is a slice that was taken outside"):
        compiled(*q.split(2, 1), *kv_cache, seq_lens, table)
    assert torch.equal(kv_cache, before)


def test_a_slice_of_a_buffer_is_filled_wherever_it_starts(backend):
    def decode(inputs, buffer):
        kernels.paged_decode(**inputs, out=buffer[-len(inputs["q"]) :])

    compiled = torch.compile(decode, fullgraph=True, backend=backend)
    for lengths in ([5, 20], [3, 9, 1], [2, 4, 6, 8]):
        inputs = make(lengths)
        got, expected = (inputs["q"].new_ones(2, 9, 4, 32) for _ in range(2))
        compiled(inputs, got[1])
        decode(inputs, expected[1])
        assert torch.equal(got, expected)


def test_given_buffers_are_filled(backend):
    def decode(inputs, out, output):
        kernels.paged_decode(**inputs, out=out)
        kernels.flash_decoding_attention(*inputs.values(), 16, output=output, kv_group_num=2)

    inputs = make([5, 20])
    out, output = torch.zeros_like(inputs["q"]), inputs["q"].new_zeros(2, 128)
    torch.compile(decode, fullgraph=True, backend=backend)(inputs, out, output)
    assert torch.equal(out, kernels.paged_decode(**inputs))
    assert torch.equal(output.view_as(out), out)


def test_the_merges_compile_whole(backend):
    def merge(outputs, lses):
        out, lse = kernels.merge_states(outputs, lses)
        kernels.merge_attn_states(out, out, lse, outputs[0], lses[0], lse, len(out) - 1)  # in place
        fp8 = torch.empty_like(out, dtype=torch.float8_e4m3fn)
        kernels.merge_attn_states(fp8, out, lse, outputs[1], lses[1], output_scale=lse.new_ones(1))
        return out, lse, fp8.float()

    compiled = torch.compile(merge, fullgraph=True, backend=backend)
    for tokens in (5, 6, 9):
        states = torch.randn(3, tokens, 2, 16, device=DEVICE).half(), torch.randn(3, 2, tokens, device=DEVICE)
        assert all(map(torch.equal, compiled(*states), merge(*states)))
    assert backend.frame_count == 2


def test_the_operations_pass_opcheck():
    q, *paged = make([5, 20], tokens=2).values()
    out, lse, heads = torch.zeros_like(q), torch.zeros(4, 4, device=DEVICE), torch.ones(4, device=DEVICE)
    outputs, lses = torch.randn(2, 4, 4, 32, device=DEVICE), torch.randn(2, 4, 4, device=DEVICE)
    merged, starts = torch.zeros_like(outputs[0]), torch.tensor([0, 3, 4], device=DEVICE)
    calls = {
        "paged_decode": (q, *paged, out, lse, heads, heads * 2, None, None, None, 0.2, 9, 30.0),
        "append_kv": (q[:, :, :2].clone(), q[:, :, 2:].clone(), *paged, None, None, None, None),
        "paged_attention": (
            q.flatten(0, 1),
            *paged[:2],
            starts,
            *paged[2:],
            out.flatten(0, 1).clone(),
            lse,
            heads,
        ),
        "mla_decode": (q, q[..., :0].clone(), paged[0][:, 0].clone(), *paged[2:], out, lse, None, 0.2, 32),
        "write_kv": (q[0, :, :2].clone(), q[0, :, 2:].clone(), *paged[:2], paged[2], None, None, None, None),
        "merge_attn_states": (merged, outputs[0], lses[0], outputs[1], lses[1], lse, 3, None),
        "merge_states": (outputs, lses, merged, lse, True),
    }
    for (name, arguments), layer in itertools.product(calls.items(), ("", "_")):
        outcomes = torch.library.opcheck(getattr(torch.ops.kcli, layer + name).default, arguments)
        assert set(outcomes.values()) == {"SUCCESS"}, layer + name
