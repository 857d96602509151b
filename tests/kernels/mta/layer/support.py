"""What the tests of `mta_attention` share."""

import pytest
import torch

from kcli import references
from kcli.kernels import mta_attention
from kcli.plugins.mta.layer.case import WEIGHTS, Case
from kcli.plugins.mta.layer.inputs import inputs
from tests.support import DEVICE, assert_right, upcast


def on_a_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def make(length, heads=2, *, on=WEIGHTS, batch=1, head_dim=16, conv_size=(2, 3), dtype="fp16", **fields):
    stages = {name: name in on for name in WEIGHTS}
    case = Case(batch, length, heads, head_dim=head_dim, conv_size=conv_size, dtype=dtype, **stages, **fields)
    return {name: tensor for name, tensor in inputs(case, DEVICE).items() if tensor is not None}


def forward_and_backward(function, tensors, incoming, **options):
    leaves = {name: x.detach().requires_grad_() for name, x in tensors.items() if name != "doc_ids"}
    out = function(**tensors | leaves, **options)
    return out, *torch.autograd.grad(out, list(leaves.values()), incoming.to(out.dtype))


def exactly(tensors):
    return {name: upcast(tensor) for name, tensor in tensors.items()}


def check(tensors, incoming=None, **options):
    incoming = torch.randn_like(tensors["q"]) if incoming is None else incoming
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_right(
            forward_and_backward(mta_attention, tensors, incoming, **options),
            forward_and_backward(references.mta_attention, exactly(tensors), incoming, **options),
            forward_and_backward(references.mta_attention, tensors, incoming, **options),
        )


def ids_of(*sequences):
    """From each sequence's runs: (id, length)."""
    return torch.tensor([[i for i, size in runs for _ in range(size)] for runs in sequences], device=DEVICE)
