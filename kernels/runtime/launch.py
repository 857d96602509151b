"""Launches that are worked out once for a shape, so that a repeated call costs the host little."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import triton
from torch import Tensor
from triton.compiler import CompiledKernel

Prepared = TypeVar("Prepared")

_REMEMBERED = 1024  # bounded, since every new length is a new entry
_NO_HOOKS = None, None, None  # the metadata for hooks, and those before and after a launch

remember = functools.lru_cache(maxsize=_REMEMBERED)
"""For functions that prepare launches from sizes."""


def by_layout(prepare: Callable[..., Prepared]) -> Callable[..., Prepared]:
    """For a function that checks tensors and prepares their launch, from all but their values and addresses.

    It is then called with the tensors in one tuple, and runs only for layouts and options that are new.
    """
    known: dict[object, Prepared] = {}

    def recall(tensors: tuple[Tensor | None, ...], *options: object) -> Prepared:
        try:
            layouts = [  # contiguous strides are quicker to compare, and differ only where they are not used
                None if t is None else (t.shape, t.is_contiguous() or t.stride(), t.dtype, t.device)
                for t in tensors
            ]
            key = options, *layouts
            return known[key]
        except (KeyError, AttributeError, TypeError):  # `prepare` names whatever is not a tensor
            pass
        prepared = prepare(*tensors, *options)
        if len(known) >= _REMEMBERED:
            known.clear()
        return known.setdefault(key, prepared)

    return recall


class Launch:
    """A kernel with its grid and every argument but the tensors, which come first in its signature.

    Triton inspects all arguments at each launch to pick a compiled variant. Here only the tensors can change
    the pick, so later calls go straight to it, past Triton's launch hooks. A launch belongs to one device.
    The kernel sees fp8 tensors as bytes. With an empty grid, nothing is compiled or launched.
    """

    def __init__(self, kernel: triton.JITFunction, grid: tuple[int, ...], **arguments: Any) -> None:
        self._kernel, self._grid, self._arguments = kernel, (*grid, 1, 1)[:3], arguments
        self._values = [arguments[name] for name in kernel.arg_names if name in arguments]
        self._variants: dict[tuple[object, ...], tuple[CompiledKernel, Callable[[], int]]] = {}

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
            compiled, stream = variant
            compiled.run(
                *self._grid, stream(), compiled.function, compiled.packed_metadata, *_NO_HOOKS,
                *addresses, *self._values,
            )  # fmt: skip
        elif all(self._grid):
            tensors = tuple(t if t is None or t.itemsize > 1 else t.view(torch.uint8) for t in tensors)
            # The interpreter gives None.
            if compiled := self._kernel[self._grid](*tensors, **self._arguments):
                driver = triton.runtime.driver.active
                stream = functools.partial(driver.get_current_stream, driver.get_current_device())
                self._variants[key] = compiled, stream
