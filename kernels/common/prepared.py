"""Launches that are worked out once for a shape, so that a repeated call costs the host little."""

import functools
from collections.abc import Callable
from typing import Any

import triton
from torch import Tensor

# For functions that prepare launches. Bounded, since every new length is a new entry.
remember = functools.lru_cache(maxsize=1024)


class Launch:
    """A kernel with its grid and every argument but the tensors, which come first in its signature.

    Triton inspects all arguments at each launch to pick a compiled variant. Here only the tensors can change
    the pick, so later calls go straight to it. A launch belongs to one device.
    """

    def __init__(self, kernel: triton.JITFunction, grid: tuple[int, ...], **arguments: Any) -> None:
        self._kernel, self._grid, self._arguments = kernel, (*grid, 1, 1)[:3], arguments
        self._values = [arguments[name] for name in kernel.arg_names if name in arguments]
        self._variants: dict[tuple[object, ...], Callable[..., None]] = {}

    def __call__(self, *tensors: Tensor | None) -> None:
        addresses: list[int | None] = []
        traits: list[object] = []
        for tensor in tensors:
            if tensor is None:
                addresses.append(None)
                traits.append(None)
            else:
                addresses.append(address := tensor.data_ptr())
                traits.append((tensor.dtype, address % 16 == 0))
        if variant := self._variants.get(key := tuple(traits)):
            variant(*addresses, *self._values)
        elif compiled := self._kernel[self._grid](*tensors, **self._arguments):  # the interpreter gives None
            self._variants[key] = compiled[self._grid]
