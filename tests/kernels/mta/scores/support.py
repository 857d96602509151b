"""What the tests of multi-token attention share."""

import torch

from kcli import references
from kcli.kernels import multi_token_attention
from tests.support import DEVICE, assert_right, upcast


def make(length, channels=(2, 2), kernel=(3, 3), groups=1, batch=1, dtype=torch.float32):
    shapes = (batch, channels[0], length, length), (channels[1], channels[0] // groups, *kernel), channels[1:]
    scores, weight, bias = (torch.randn(shape, dtype=dtype, device=DEVICE) for shape in shapes)
    return [scores, weight, bias / length]


def forward_and_backward(operation, tensors, incoming, **options):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    out = operation(*leaves, **{"padding": 1, "causal_conv": True} | options)
    return out, *torch.autograd.grad(out, leaves, incoming.to(out.dtype))


def check(tensors, relayout=lambda incoming: incoming, **options):
    like = references.multi_token_attention(*tensors, **{"padding": 1} | options)
    incoming = relayout(torch.randn_like(like))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = [
            forward_and_backward(references.multi_token_attention, given, incoming, **options)
            for given in (map(upcast, tensors), tensors)
        ]
    assert_right(forward_and_backward(multi_token_attention, tensors, incoming, **options), *expected)
