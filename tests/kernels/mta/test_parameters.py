"""Both modules' parameters, on their way from the meta device."""

import copy

import pytest
import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from kcli.correctness.tensors import PoisonedAllocations
from kcli.kernels import MTAAttention, MultiTokenAttention


def layers():
    return nn.ModuleDict(
        {"whole": MTAAttention(3, 8, conv_size=(2, 3)), "given": MultiTokenAttention(3, 3, 3)}
    )


class Model(PreTrainedModel):
    config_class = PreTrainedConfig

    def __init__(self, config):
        super().__init__(config)
        self.layers = layers()
        self.post_init()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_from_pretrained_initialises_only_what_the_checkpoint_lacks(dtype):
    saved = {"layers.whole.post_mix": torch.randn(3, 3)}
    with PoisonedAllocations(again=False):
        loaded = Model.from_pretrained(None, config=PreTrainedConfig(), state_dict=saved, dtype=dtype).layers
    assert torch.equal(loaded.whole.post_mix, saved["layers.whole.post_mix"].to(dtype))
    for name in ("whole.pre_conv", "whole.pre_mix", "whole.post_conv", "given.bias"):
        assert torch.equal(loaded.get_parameter(name), layers().get_parameter(name).to(dtype)), name
    assert 0 < loaded.given.weight.abs().max() < 0.2
    assert {type(parameter) for parameter in loaded.parameters()} == {nn.Parameter}


def test_weights_that_are_assigned_to_a_meta_module_are_kept():
    with torch.device("meta"):
        module = copy.deepcopy(layers()).half()
    saved = {name: torch.randn_like(weight) for name, weight in layers().state_dict().items()}
    module.load_state_dict(copy.deepcopy(saved), assign=True)
    torch.testing.assert_close(module.state_dict(), saved, rtol=0, atol=0)
    assert {type(parameter) for parameter in module.parameters()} == {nn.Parameter}
