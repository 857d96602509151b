"""`MTAAttention`, and `mta_attention` under autocast, torch.compile and CUDA graphs."""

import re
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional as F

from kcli import references
from kcli.kernels import MTAAttention, mta_attention
from tests.kernels.mta.layer.support import forward_and_backward, make
from tests.support import DEVICE, torchrun


def trained(heads, head_dim, **options):
    module = MTAAttention(heads, head_dim, device=DEVICE, **options)
    for parameter in module.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return module


def test_it_starts_as_ordinary_attention():
    q, k, v = make(5, on=(), dtype="fp32").values()
    module = MTAAttention(2, 16, conv_size=(3, 5), gated_norm=False, device=DEVICE)
    assert [name for name, _ in module.named_parameters()] == ["pre_conv", "pre_mix", "post_conv", "post_mix"]
    torch.testing.assert_close(module(q, k, v), F.scaled_dot_product_attention(q, k, v, is_causal=True))


def test_it_takes_a_scale_and_a_size_for_each_convolution():
    q, k, v = make(3, 1, on=(), dtype="fp32").values()
    module = MTAAttention(
        1, 16, conv_size=(2, 5), post_conv_size=1, gated_norm=False, scale=0.7, device=DEVICE
    )
    assert (module.pre_conv.shape[2:], module.post_conv.shape[2:], module.context) == ((2, 5), (1, 1), 1)
    assert MTAAttention(1, 16, pre_conv_size=(3, 7)).context == 7
    wanted = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.7)
    torch.testing.assert_close(module(q, k, v), wanted)


def test_sharded_weights_are_reset_after_meta_initialisation():
    assert (
        torchrun(2, Path(__file__).with_name("sharded.py"), CUDA_VISIBLE_DEVICES="").count("as unsharded")
        == 2
    )


def test_the_gated_norm_follows_the_attention():
    module, tensors = trained(2, 16, pre_conv=False, post_conv=False), make(4, on=(), dtype="fp32")
    out = references.mta_attention(**tensors, pre_mix=module.pre_mix, post_mix=module.post_mix)
    wanted = references.gated_norm(out, module.norm.weight, module.gate.weight, module.gate.bias)
    torch.testing.assert_close(module(**tensors), wanted)


@pytest.mark.parametrize(
    ("lengths", "heads", "size"),
    [((2, 4, 6), 2, (2, 5)), pytest.param((1, 63, 257, 2049, 5000), 16, (6, 11), marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize("gated_norm", [False, True])
def test_appending_tokens_never_changes_earlier_outputs(lengths, heads, size, gated_norm):
    module = trained(heads, 16, conv_size=size, gated_norm=gated_norm, dtype=torch.float16)
    tensors = make(lengths[-1], heads, on=()).values()
    *shorter, whole = (module(*(tensor[:, :, :length] for tensor in tensors)) for length in lengths)
    exactly = {} if gated_norm else {"rtol": 0, "atol": 0}  # the gate's product is PyTorch's, tiled by shape
    for out in shorter:
        torch.testing.assert_close(out, whole[:, :, : out.shape[2]], **exactly)


@pytest.mark.parametrize(("post_conv", "context"), [(True, 2), (False, 1)])
def test_the_context_is_just_what_a_step_needs(post_conv, context):
    module = trained(1, 16, conv_size=(2, 3), post_conv=post_conv, gated_norm=False)
    q, k, v = make(4, 1, on=(), dtype="fp32").values()
    assert module.context == context
    whole, enough = (module(q[:, :, -rows:], k, v)[:, :, -1] for rows in (4, context + 1))
    torch.testing.assert_close(enough, whole)
    weights = dict(module.named_parameters())
    for rows in range(1, context + 1):
        with pytest.raises(ValueError, match=re.escape(f"pass q[:, :, -{context + 1}:], and take the last")):
            module(q[:, :, -rows:], k, v)
        with pytest.raises(ValueError, match=f"the {context} queries before"):
            references.mta_attention(q[:, :, -rows:], k, v, **weights)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"conv_size": (6, 10)}, "must be odd"),
        ({"conv_size": 0}, "conv_size"),
        ({"post_conv_size": 2}, "post_conv_size is 2 keys wide"),
        ({"scale": "1"}, "scale"),
        ({"heads": 0}, "0 heads"),
    ],
)
def test_a_bad_module_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        MTAAttention(**{"heads": 2, "head_dim": 16} | options)


def test_the_module_names_other_heads_than_its_own():
    with pytest.raises(ValueError, match=r"q has shape \[1, 2, 4, 16\].*\[batch, 4, queries, 16\]"):
        MTAAttention(4, 16, device=DEVICE)(**make(4, on=()))


def test_autocast_casts_every_tensor_and_gradients_keep_their_dtype():
    tensors = make(3, 1, dtype="fp32")
    with torch.autocast(DEVICE.type, torch.float16):
        out, *grads = forward_and_backward(mta_attention, tensors, tensors["q"])
    halves = {name: tensor.half() for name, tensor in tensors.items()}
    wanted, *wanted_grads = forward_and_backward(mta_attention, halves, tensors["q"])
    torch.testing.assert_close(
        [out, *grads], [wanted, *(grad.float() for grad in wanted_grads)], rtol=0, atol=0
    )


def test_one_whole_graph_serves_changing_lengths():
    torch.compiler.reset()
    backend = CompileCounterWithBackend("inductor" if DEVICE.type == "cuda" else "aot_eager")
    compiled = torch.compile(mta_attention, fullgraph=True, backend=backend)
    for length in (2, 3, 4):
        tensors = make(length, 1, on=("pre_conv", "post_mix"))
        results = (forward_and_backward(call, tensors, tensors["q"]) for call in (compiled, mta_attention))
        assert all(map(torch.equal, *results))
    assert backend.frame_count == 2  # the first length, and then any


def test_a_compiled_module_under_autocast():
    module, tensors = trained(1, 16, conv_size=(2, 3)), make(2, 1, on=())
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.autocast(DEVICE.type, torch.float16):
        outs = [function(**tensors) for function in (compiled, module)]
    torch.testing.assert_close(*outs)
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), module.post_conv) for out in outs))


def test_the_operations_pass_opcheck():
    q, k, v, mix = make(2, 1, on=("post_mix",)).values()
    weights, needed = [None, None, None, mix], [False, False, False, True]
    doc_ids = torch.tensor([[0, -1]], device=DEVICE)
    out, stats = torch.ops.kcli.mta_attention(q, k, v, *weights, doc_ids, 0.5)
    leaves = [x if x is None else x.clone().requires_grad_() for x in (q, k, v, *weights)]
    for op, arguments in (
        (torch.ops.kcli.mta_attention, (*leaves, doc_ids, 0.5)),
        (torch.ops.kcli.mta_attention_backward, (out, stats, q, k, v, weights, doc_ids, 0.5, needed)),
    ):
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


@pytest.mark.gpu
def test_a_captured_graph_replays_on_new_values():
    tensors = make(333)

    def step():
        return forward_and_backward(mta_attention, tensors, tensors["q"])

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    for tensor in tensors.values():
        tensor.normal_()
    graph.replay()
    assert all(map(torch.equal, captured, step()))
