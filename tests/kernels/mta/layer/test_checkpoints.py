"""The authors' state dicts."""

import pytest
import torch
from torch import nn

from kcli.kernels import MTAAttention, convert_mta_state_dict
from kcli.references.mta.layer import mix

SHAPES = {
    "mta_kernel": (4, 1, 2, 3),
    "wpsm.weight": (4, 4),
    "mta_kernel_after_sm": (4, 1, 3, 1),
    "head_kernel": (2, 2, 2),
    "subln.weight": (8,),
    "gate.weight": (1, 8),
    "gate.bias": (1,),
}


def drawn(shapes):
    return {name: torch.randn(shape) for name, shape in shapes.items() if shape}


def test_a_layer_loads_and_its_groups_of_heads_multiply_from_the_right():
    theirs, module = drawn(SHAPES), MTAAttention(4, 8, pre_conv_size=(2, 3), post_conv_size=(3, 1))
    module.load_state_dict(convert_mta_state_dict(theirs))
    ours = module.pre_conv, module.pre_mix, module.post_conv, module.norm.weight, *module.gate.parameters()
    assert all(map(torch.equal, ours, (theirs[name] for name in SHAPES if name != "head_kernel")))
    probs = torch.randn(1, 4, 3, 3)
    wanted = torch.einsum("bnhij,nhg->bngij", probs.unflatten(1, (2, 2)), theirs["head_kernel"]).flatten(1, 2)
    torch.testing.assert_close(mix(probs, module.post_mix), wanted)


def test_a_whole_model_keeps_its_other_weights():
    attention = nn.ModuleDict({"wq": nn.Linear(2, 2, bias=False)})
    attention["mta"] = MTAAttention(4, 8, pre_conv=False, pre_mix=False, post_conv=False, gated_norm=False)
    model = nn.ModuleDict({"attention": attention, "gate": nn.Linear(2, 2, bias=False)})
    theirs = drawn({"attention.wposm.weight": (4, 4), "attention.wq.weight": (2, 2), "gate.weight": (2, 2)})
    model.load_state_dict(convert_mta_state_dict(theirs, "mta"))
    assert torch.equal(attention["mta"].post_mix, theirs["attention.wposm.weight"])


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"my_mta_kernel": (1,)}, "none of the authors' weights"),
        (SHAPES | {"gate.weight": (8, 8)}, "gate.weight gives 8 gates"),
        (SHAPES | {"gate.weight": None, "gate.bias": None}, "gate.weight is missing"),
        (SHAPES | {"subln.weight": None}, "subln.weight is missing"),
    ],
)
def test_what_the_module_cannot_compute_is_refused(shapes, message):
    with pytest.raises(ValueError, match=message):
        convert_mta_state_dict(drawn(shapes))
