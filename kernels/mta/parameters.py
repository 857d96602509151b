"""Parameters that get their starting values when they leave the meta device.

transformers' `from_pretrained` builds a model there, allocates with `empty_like` each weight that the
checkpoint lacks, and then initialises only the layers that it knows. Ours would keep what the memory held.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


@functools.cache
def parameter_type(initialise: Callable[[Tensor], object]) -> type[nn.Parameter]:
    """On the meta device, its `empty_like` is initialised. Anywhere else it makes a plain parameter."""

    class MetaParameter(nn.Parameter):
        def __new__(cls, data: Tensor, requires_grad: bool = True) -> Any:
            return nn.Parameter.__new__(cls if data.is_meta else nn.Parameter, data, requires_grad)

        @classmethod
        def __torch_function__(
            cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
        ) -> Any:
            result = super().__torch_function__(func, types, args, kwargs or {})
            if func is torch.empty_like:
                initialise(result.detach())
            return result

    return MetaParameter
