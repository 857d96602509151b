"""A gradient is right, or the backward pass raises. It is never dropped."""

import gc
import weakref

import pytest
import torch
from torch.autograd import forward_ad

from kcli import kernels
from tests.kernels.mta.layer import support as mta_layer_support
from tests.kernels.mta.scores import support as mta_support
from tests.kernels.paged import support as decoding
from tests.support import DEVICE

COMPILER = "inductor" if DEVICE.type == "cuda" else "aot_eager"


@pytest.fixture(params=["eager", "compiled"])
def run(request):
    torch.compiler.reset()
    if request.param == "eager":
        return lambda function, **_: function
    return lambda function, fullgraph=True: torch.compile(function, fullgraph=fullgraph, backend=COMPILER)


def paged(**options):
    return list(decoding.make([20, 33], dtype=torch.float32, **options).values())


def state():
    return torch.randn(2, 4, 32, device=DEVICE), torch.randn(4, 2, device=DEVICE)


def decode(x, q, *cache):
    return kernels.paged_decode(x, *cache)


def decode_into_a_buffer(x, q, *cache):
    out = torch.zeros_like(q)
    kernels.paged_decode(x, *cache, out=out)
    return out


def decode_lse(x, q, *cache):
    return kernels.paged_decode(x, *cache, return_lse=True)[1]


def decode_with_sinks(x, q, *cache):
    return kernels.paged_decode(q, *cache, sinks=x[0, :, 0])


def colossal(x, q, *cache):
    return kernels.flash_decoding_attention(x, *cache, 16, kv_group_num=2)


def append_then_decode(x, q, *cache):
    kernels.append_kv(q[:, :2], x[:, :2], *cache)
    return kernels.paged_decode(q, *cache)


def write_then_attend(x, q, k_cache, v_cache, seq_lens, table):
    kernels.write_kv(q[:, :2], x[:, :2], k_cache, v_cache, table[:, 0] * 16)
    return kernels.paged_attention(q, k_cache, v_cache, torch.arange(3, device=DEVICE), seq_lens, table)


def decode_latents(x, q, k_cache, v_cache, *paging):
    return kernels.mla_decode((q, x[..., :0]), k_cache[:, 0], *paging, scale=0.2, latent_dim=32)


def append_then_read(x, q, k_cache, *rest):
    kernels.append_kv(x[:, :2], q[:, :2], k_cache, *rest)
    return k_cache


def append_to_a_view_then_read(x, q, k_cache, v_cache, *paging):
    kv = torch.stack([k_cache, v_cache])
    kernels.append_kv(x[:, :2], q[:, :2], kv[0], kv[1], *paging)
    return kv


def append_to_unpacked_views_then_read(x, q, k_cache, v_cache, *paging):
    kv = torch.stack([k_cache, v_cache])
    kernels.append_kv(x[:, :2], q[:, :2], *kv, *paging)
    return kv


def append_to_layers(x, q, k_cache, v_cache, *paging):
    out, (*layers, only_read) = q, torch.stack([torch.stack([k_cache, v_cache]).transpose(2, 3)] * 3)
    for layer in layers:
        caches = [cache.transpose(1, 2) for cache in layer]
        kernels.append_kv(x[:, :2], x[:, 2:], *caches, *paging)
        out = out + kernels.paged_decode(q, *caches, *paging)
    return out + kernels.paged_decode(q, *only_read.transpose(2, 3), *paging)


def merge_many(x, q, *_):
    return kernels.merge_states(torch.stack([x, q]), q.new_zeros(2, 4, 2))[0]


def merge_two(x, q, *_):
    out, lse = torch.zeros_like(q), q.new_zeros(4, 2)
    kernels.merge_attn_states(out, q, lse, x, lse)
    return out


def merge_over_a_history(x, q, *_):
    out, lse = x * 2, q.new_zeros(4, 2)
    kernels.merge_attn_states(out, q, lse, q, lse)
    return out


def check_refusal(step, x, *arguments):
    weight = torch.ones_like(x, requires_grad=True)
    with torch.no_grad():
        wanted = step(x * weight, *arguments).clone()
    out = step(x * weight, *arguments)
    assert torch.equal(out, wanted)
    loss = out.sum() + weight.sum()  # a residual path, so that the backward pass has somewhere to go
    with pytest.raises(RuntimeError, match="has no backward pass"):
        torch.autograd.grad(loss, weight)


@pytest.mark.parametrize(
    "step",
    [
        decode, decode_into_a_buffer, decode_lse, decode_with_sinks, colossal, append_then_decode,
        append_then_read, append_to_a_view_then_read, append_to_unpacked_views_then_read, append_to_layers,
        write_then_attend, decode_latents, merge_many, merge_two, merge_over_a_history,
    ],
)  # fmt: skip
def test_serving_calls_run_forward_and_refuse_to_go_back(run, step):
    check_refusal(run(step), state()[0], *paged())


@pytest.mark.parametrize("prefix_len", [0, 16])
def test_so_does_a_shared_prefix(run, prefix_len):
    q, *cache = paged()
    check_refusal(run(lambda x: kernels.shared_prefix_decode(x, *cache, prefix_len), fullgraph=False), q)


def test_so_do_sparse_attention_and_its_factors(run):
    q, order = torch.randn(1, 64, 1, 64, device=DEVICE), torch.arange(64, device=DEVICE)
    layout = kernels.BlockLayout(*4 * [order.view(1, 1, 64)])
    rows = q[0].transpose(0, 1)
    check_refusal(run(lambda v: kernels.sparse_attention(q, q, v, layout), fullgraph=False), q)
    check_refusal(run(lambda k: kernels.landmark_direction_factors(rows, k, order)[1], fullgraph=False), rows)


def test_training_goes_on_beside_a_call_that_needs_no_gradient(run):
    def step(x, q, *cache):
        return (x * kernels.paged_decode(q, *cache) + kernels.paged_decode(x.detach(), *cache)).sum()

    x, inputs = state()[0].requires_grad_(), paged()
    run(step)(x, *inputs).backward()
    assert torch.equal(x.grad, kernels.paged_decode(*inputs))


def test_forward_mode_is_refused():
    q, *cache = paged()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="paged_decode has no backward"):
        kernels.paged_decode(forward_ad.make_dual(q, q), *cache)


@pytest.mark.parametrize("reader", ["decoder", "PyTorch", "PyTorch on the base"])
@pytest.mark.parametrize("kind", ["indexed", "unpacked", "from no_grad"])
def test_every_reader_of_a_cache_refuses_the_gradient_of_every_step(run, kind, reader):
    q, *caches, seq_lens, table = paged()
    kv = torch.stack(caches)
    with torch.set_grad_enabled(kind != "from no_grad"):
        caches = list(kv) if kind == "unpacked" else [kv[0], kv[1]]
    steps = [torch.randn_like(q, requires_grad=True) for _ in range(3)]
    for step, x in enumerate(steps):
        kernels.append_kv(x[:, :2], x[:, 2:], *caches, seq_lens - 2 + step, table)
    read = {
        "decoder": lambda: kernels.paged_decode(q, *caches, seq_lens, table),
        "PyTorch": lambda: caches[1] + 1,
        "PyTorch on the base": lambda: kv + 1,
    }[reader]
    for x in steps:
        with pytest.raises(RuntimeError, match="has no backward pass"):
            torch.autograd.grad(run(read)().sum() + x.sum(), x, retain_graph=True)


@pytest.mark.parametrize(("unpacked", "searches"), [("at every step", 2), ("once", 1), ("never", 0)])
def test_a_loop_over_the_layers_of_one_cache_runs_step_after_step(monkeypatch, unpacked, searches):
    q, *caches, seq_lens, table = paged()
    kv, found, search = torch.stack([torch.stack(caches)] * 3), [], gc.get_referrers
    monkeypatch.setattr(gc, "get_referrers", lambda kind: found.append(kind) or search(kind))
    kept = [tuple(layer) for layer in kv] if unpacked == "once" else None
    for _ in range(2):
        x = torch.randn_like(q, requires_grad=True)
        indexed = ((kv[i, 0], kv[i, 1]) for i in range(3))
        for k, v in kept or (indexed if unpacked == "never" else kv):
            kernels.append_kv(x[:, :2], x[:, 2:], k, v, seq_lens, table)
            out = kernels.paged_decode(q, k, v, seq_lens, table)
        for reader in (out, kv):
            with pytest.raises(RuntimeError, match="has no backward pass"):
                torch.autograd.grad(reader.sum() + x.sum(), x, retain_graph=True)
    assert len(found) == searches  # each takes milliseconds


def test_views_that_are_not_written_keep_their_gradients():
    (q, lse), x = state(), torch.randn(3, 2, 4, 32, device=DEVICE, requires_grad=True)
    buffer = x * 2
    _, refused, _ = buffer
    buffer.mul_(3)
    out, side, other = buffer
    earlier = other.sum()
    kernels.merge_attn_states(out, side, lse, q, lse)
    assert torch.equal(other, x[2] * 2 * 3)
    assert torch.autograd.grad(earlier, x, retain_graph=True)[0][:, 0, 0, 0].tolist() == [0, 0, 6]
    with pytest.raises(RuntimeError, match="has no backward pass"):
        out.sum().backward()
    with pytest.raises(RuntimeError, match="another view of its base has been modified inplace"):
        refused.sum()


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("rows", [2, 3])
def test_a_reused_buffer_refuses_the_gradient_of_all_that_it_holds(rows, in_place):
    buffer, (q, lse) = torch.zeros(rows, 4, 32, device=DEVICE), state()
    steps = [torch.randn_like(q, requires_grad=True) for _ in range(3)]
    for x in steps:
        kernels.merge_attn_states(buffer[:2], buffer[:2] if in_place else q, lse, x, lse)
    for x in steps if in_place else steps[-1:]:
        with pytest.raises(RuntimeError, match="has no backward pass"):
            torch.autograd.grad(buffer.sum() + x.sum(), x, retain_graph=True)


def test_bad_keys_are_named_when_the_cache_has_a_history():
    q, *cache = paged()
    kernels.append_kv(q.requires_grad_()[:, :2], q[:, 2:], *cache)
    with pytest.raises((TypeError, ValueError), match="k has dtype"):
        kernels.append_kv(q[:, :2].long(), q[:, 2:].long(), *cache)


def test_a_partly_overwritten_history_is_refused():
    (q, lse), x = state(), torch.randn(3, 4, 32, device=DEVICE, requires_grad=True)
    buffer = x * 2
    kernels.merge_attn_states(buffer[:2], q.requires_grad_(), lse, q, lse)
    with pytest.raises(RuntimeError, match="has no backward pass"):
        torch.autograd.grad(buffer.sum(), x)


def test_a_reused_buffer_does_not_keep_every_steps_graph():
    q, *cache = paged()
    weight, out, activations = torch.ones_like(q, requires_grad=True), torch.zeros_like(q), []
    for _ in range(3):
        x = torch.randn_like(q)
        activations.append(weakref.ref(x.untyped_storage()))  # which the product saves
        kernels.paged_decode(x * weight, *cache, out=out)
    gc.collect()
    assert [activation() is None for activation in activations] == [True, True, False]
    with pytest.raises(RuntimeError, match="has no backward pass"):
        out.sum().backward()


def written_by_each_call():
    (out, lse), (q, *cache) = state(), paged()
    sides = *state(), *state()
    return {
        "output": (out, lambda: kernels.merge_attn_states(out, *sides)),
        "output_lse": (lse, lambda: kernels.merge_attn_states(out, *sides, lse)),
        "out": (out, lambda: kernels.paged_decode(q, *cache, out=out)),
        "ColossalAI": (
            out,
            lambda: kernels.flash_decoding_attention(q, *cache, 16, None, out, kv_group_num=2),
        ),
        "k_cache": (cache[0], lambda: kernels.append_kv(q[:, :2], q[:, 2:], *cache)),
        "v_cache": (cache[1], lambda: kernels.append_kv(q[:, :2], q[:, 2:], *cache)),
    }


@pytest.mark.parametrize("grad_mode", [False, True])
@pytest.mark.parametrize("name", ["output", "output_lse", "out", "ColossalAI", "k_cache", "v_cache"])
def test_overwriting_a_saved_tensor_gives_the_usual_error(run, name, grad_mode):
    written, write = written_by_each_call()[name]
    loss = (torch.ones_like(written, requires_grad=True) * written).sum()
    with torch.set_grad_enabled(grad_mode):
        run(write)()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("name", ["output", "out", "k_cache"])
def test_a_leaf_that_needs_a_gradient_is_not_overwritten(run, name):
    written, write = written_by_each_call()[name]
    before = written.clone()
    written.requires_grad_()
    with pytest.raises(RuntimeError, match="leaf Variable that requires grad"):
        run(write)()
    assert torch.equal(written, before)


def on_scores():
    scores, weight, _ = mta_support.make(6)
    return lambda x: kernels.multi_token_attention(x, weight, padding=1), scores


def from_queries():
    tensors = mta_layer_support.make(3, 1, dtype="fp32")
    return lambda x: kernels.mta_attention(**tensors | {"q": x}), tensors["q"]


@pytest.mark.parametrize("backend", [None, "eager", COMPILER])
@pytest.mark.parametrize("make", [on_scores, from_queries])
def test_a_gradient_penalty_raises(make, backend):
    torch.compiler.reset()
    function, x = make()
    x.requires_grad_()
    incoming = torch.randn_like(x)
    (wanted,) = torch.autograd.grad(function(x), x, incoming)
    function = torch.compile(function, fullgraph=True, backend=backend) if backend else function
    with pytest.raises(RuntimeError, match=r"no second derivative|double backward|donated buffers"):
        loss = (function(x) * incoming).sum()
        (grad,) = torch.autograd.grad(loss, x, create_graph=True)
        assert torch.equal(grad, wanted)
        (loss + grad.square().sum()).backward()
