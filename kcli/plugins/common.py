"""What several of the built-in plugins share."""

from typing import Any

from torch import Tensor

from kcli.api import Model, slice_of_wider

GRAIN = 16
"""Every kernel's tiles and splits begin at multiples of this, so inputs plant dominant keys there."""


def attention_sizes(model: Model) -> dict[str, Any]:
    """A `for_model` for cases with these fields."""
    return {name: getattr(model, name) for name in ("heads", "kv_heads", "head_dim", "dtype")}


def all_sliced(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each with strides of its own, and NaN around its rows."""
    return {name: slice_of_wider(t, margin) for margin, (name, t) in enumerate(tensors.items(), start=1)}


def as_pair(size: int | tuple[int, int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size
