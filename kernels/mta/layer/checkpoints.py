"""Reading the checkpoints of the paper's authors (facebookresearch/RAM, projects/mta)."""

from collections.abc import Mapping

import torch
from torch import Tensor

_NAMES = {
    "mta_kernel": "pre_conv",
    "wpsm.weight": "pre_mix",
    "mta_kernel_after_sm": "post_conv",
    "wposm.weight": "post_mix",
    "head_kernel": "post_mix",
    "subln.weight": "norm.weight",
}
_GATE = "gate.weight", "gate.bias"  # names that other layers have too


def convert_mta_state_dict(state_dict: Mapping[str, Tensor], submodule: str = "") -> dict[str, Tensor]:
    """The authors' state dict, of one attention layer or a whole model, under `MTAAttention`'s names.

    `submodule` is the attribute under which your attention layer holds its `MTAAttention`. All other entries
    stay as they are.
    """
    layers = {
        key.removesuffix(name) for key in state_dict for name in _NAMES if f".{key}".endswith(f".{name}")
    }
    if not layers:
        raise ValueError(f"state_dict has none of the authors' weights: {', '.join(_NAMES)}")
    converted = dict(state_dict)
    for layer in sorted(layers):
        own = {name: converted.pop(layer + name) for name in (*_NAMES, *_GATE) if layer + name in converted}
        _check_gated_norm(layer, own)
        if "head_kernel" in own:  # each group of heads has a matrix, which multiplies from the right
            own["head_kernel"] = torch.block_diag(*own["head_kernel"].mT)
        prefix = f"{layer}{submodule}." if submodule else layer
        converted |= {prefix + _NAMES.get(name, name): tensor for name, tensor in own.items()}
    return converted


def _check_gated_norm(layer: str, own: Mapping[str, Tensor]) -> None:
    missing = [layer + name for name in ("subln.weight", *_GATE) if name not in own]
    if 0 < len(missing) < 3:
        raise ValueError(f"{missing[0]} is missing, but MTAAttention has its norm and its gate only together")
    if not missing and (gates := own["gate.weight"].shape[0]) != 1:
        raise ValueError(f"{layer}gate.weight gives {gates} gates a head, but MTAAttention has 1 (gate_1d)")
