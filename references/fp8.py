"""The scale that goes with an fp8 tensor."""

import torch
from torch import Tensor


def usable_scale(scale: Tensor) -> Tensor:
    """As a scalar. NaN, an infinity or nearly 0 counts as 0."""
    size = scale.to(torch.promote_types(scale.dtype, torch.float32)).abs()
    return scale.where((size >= 1e-30) & (size <= 1e30), 0).reshape(())


def unscaled(real: Tensor, scale: Tensor) -> Tensor:
    """The values to store. Under a scale of 0 they are zeros."""
    scale = usable_scale(scale)
    return real / scale.where(scale != 0, torch.inf)
