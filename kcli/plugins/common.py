"""What several of the built-in plugins share."""

import dataclasses
from typing import Any

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from kcli.api import Model, Provider, Unsupported, slice_of_wider
from kcli.kernels.runtime.config import override

GRAIN = 16
"""Every kernel's tiles and splits begin at multiples of this, so inputs plant dominant keys there."""

WARPS, STAGES = (1, 2, 4, 8), (1, 2, 3, 4, 5)
"""For a space."""


def without_gluon(provider: Provider, config_type: type) -> Provider:
    def run(**arguments: Any) -> Any:
        with override(config_type, gluon=0):
            return provider.run(**arguments)

    note = "kcli's own plain Triton kernel; its host time includes choosing it"
    return dataclasses.replace(provider, run=run, note=note, variant=True)


def cudnn_attention(**arguments: Any) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return scaled_dot_product_attention(**arguments, enable_gqa=True)


def attention_sizes(model: Model) -> dict[str, Any]:
    """A `for_model` for cases with these fields."""
    return {name: getattr(model, name) for name in ("heads", "kv_heads", "head_dim", "dtype")}


def attention_fields(model: Model) -> dict[str, Any]:
    """With the options that the model's attention uses. A case without such a field refuses the model."""
    options = {name: getattr(model, name) for name in ("window_left", "softcap", "sinks")}
    used = {name: value for name, value in options.items() if value is not None and value is not False}
    return attention_sizes(model) | used


def decoding_fields(model: Model) -> dict[str, Any]:
    if model.latent_dim is not None:
        raise Unsupported("it decodes with latent attention, so ask for the kernel mla")
    return attention_fields(model)


def all_sliced(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each with strides of its own, and NaN around its rows."""
    return {name: slice_of_wider(t, margin) for margin, (name, t) in enumerate(tensors.items(), start=1)}


def as_pair(size: int | tuple[int, int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size
