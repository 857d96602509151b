"""Multi-token attention under autocast, torch.compile and CUDA graphs, and in Liger-Kernel's place."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from kcli import references
from kcli.kernels import MultiTokenAttention, multi_token_attention
from kcli.kernels.mta.scores.options import Convolution
from tests.kernels.mta.scores.support import forward_and_backward, make
from tests.support import DEVICE, assert_right, upcast


def autocasting(function, dtype):
    def call(*tensors, **options):
        with torch.autocast(DEVICE.type, dtype):
            return function(*tensors, **options)

    return call


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("scores_are_cast", [False, True])
def test_autocast_acts_as_on_a_convolution(dtype, scores_are_cast):
    scores, *parameters = make(16)
    tensors = [scores.to(dtype) if scores_are_cast else scores, *parameters]
    incoming = torch.randn_like(scores, dtype=dtype)
    results = forward_and_backward(autocasting(multi_token_attention, dtype), tensors, incoming)
    assert results[0].dtype == dtype
    assert_right(
        results,
        forward_and_backward(references.multi_token_attention, map(upcast, tensors), incoming),
        forward_and_backward(autocasting(references.multi_token_attention, dtype), tensors, incoming),
    )


@pytest.mark.parametrize("options", [{}, {"stride": 2, "dilation": 2, "sparse": True}])
def test_one_whole_graph_serves_changing_lengths(options):
    torch.compiler.reset()
    backend = CompileCounterWithBackend("inductor" if DEVICE.type == "cuda" else "aot_eager")
    compiled = torch.compile(multi_token_attention, fullgraph=True, backend=backend)
    for length in (5, 8, 11):
        tensors = make(length)
        incoming = torch.randn_like(references.multi_token_attention(*tensors, padding=1, **options))
        results = (
            forward_and_backward(function, tensors, incoming, **options)
            for function in (compiled, multi_token_attention)
        )
        assert all(map(torch.equal, *results))
    assert backend.frame_count == 2  # the first length, and then any


def test_a_compiled_module_under_autocast():
    module = MultiTokenAttention(2, 2, 3, padding=1, causal_conv=True, device=DEVICE)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    scores = make(8)[0]
    with torch.autocast(DEVICE.type, torch.float16):
        outs = [function(scores) for function in (compiled, module)]
    assert torch.equal(*outs)
    assert torch.equal(*(torch.autograd.grad(out.sum(), module.weight)[0] for out in outs))


@pytest.mark.parametrize("sparse", [False, True])
def test_the_operations_pass_opcheck(sparse):
    scores, weight, bias = (tensor.requires_grad_() for tensor in make(6))
    conv = list(Convolution(2, 1, 1, 1, 1, 1, groups=1, out_length=6))
    forward = scores, weight, None if sparse else bias, conv, sparse
    with torch.no_grad():
        out, stats = torch.ops.kcli.multi_token_attention(*forward)
    backward = out, scores.detach(), stats, weight.detach(), conv, True, not sparse
    for op, arguments in (
        (torch.ops.kcli.multi_token_attention, forward),
        (torch.ops.kcli.multi_token_attention_backward, backward),
    ):
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


@pytest.mark.gpu
@pytest.mark.parametrize("sparse", [False, True])
def test_a_captured_graph_replays_on_new_values(sparse):
    tensors = make(1024, (4, 4), dtype=torch.bfloat16)

    def step():
        return forward_and_backward(multi_token_attention, tensors, tensors[0], sparse=sparse)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    for tensor in tensors:
        tensor.normal_()
    graph.replay()
    assert all(map(torch.equal, captured, step()))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", [{}, {"stride": 2}, {"dilation": 2, "padding": 2}, {"groups": 2}, {"sparse": True}]
)
def test_it_agrees_with_liger(options):
    liger = pytest.importorskip("liger_kernel.transformers.multi_token_attention")
    theirs = liger.LigerMultiTokenAttention(4, 4, 3, **{"padding": 1} | options).to(DEVICE)
    ours = MultiTokenAttention(4, 4, 3, **{"padding": 1} | options, causal_conv=True, device=DEVICE)
    torch.nn.init.normal_(theirs.bias, std=0.01)
    ours.load_state_dict(theirs.state_dict())
    scores = make(128, (4, 4), batch=2)[0].requires_grad_()
    incoming = torch.randn_like(ours(scores))

    def step(module):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            out = module(scores)
            return out, *torch.autograd.grad(out, [scores, *module.parameters()], incoming.clone())

    for result, wanted in zip(step(ours), step(theirs), strict=True):
        torch.testing.assert_close(result, wanted, rtol=0, atol=1e-5 * wanted.abs().max().item())
