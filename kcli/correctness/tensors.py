"""Handling a provider's tensors so that nothing stale, unwritten or overwritten goes unseen."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kcli.api import Inputs
from kcli.core.compat import TorchDispatchMode

_aten = torch.ops.aten
_UNINITIALISED = (
    _aten.empty,
    _aten.empty_like,
    _aten.empty_strided,
    _aten.new_empty,
    _aten.new_empty_strided,
)


def tensors_in(inputs: Inputs) -> dict[str, Tensor]:
    return {name: value for name, value in inputs.items() if isinstance(value, Tensor)}


def duplicate(inputs: Inputs) -> Inputs:
    """A copy with the same strides, the same aliasing, and the same bytes around each view."""
    return inputs | copy.deepcopy(tensors_in(inputs))


def overwrite(inputs: Inputs, fresh: Inputs) -> Inputs:
    """`fresh`'s values in the tensors of `inputs`, which defeats a cache keyed on identity or address."""
    old, new = tensors_in(inputs), tensors_in(fresh)
    if {name: _layout(t) for name, t in old.items()} != {name: _layout(t) for name, t in new.items()}:
        return duplicate(fresh)
    for name, tensor in old.items():
        storage_bytes(tensor).copy_(storage_bytes(new[name]))
    return fresh | old


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), len(tensor.untyped_storage())


def storage_bytes(tensor: Tensor) -> Tensor:
    """All the memory that the tensor is a view of."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def is_unchanged(tensor: Tensor, original: Tensor) -> bool:
    return _layout(tensor) == _layout(original) and torch.equal(
        storage_bytes(tensor), storage_bytes(original)
    )


def shares_memory(tensor: Tensor, others: Mapping[str, Tensor]) -> bool:
    address = tensor.untyped_storage().data_ptr()
    return any(other.untyped_storage().data_ptr() == address for other in others.values())


def equal_bits(a: Tensor, b: Tensor) -> bool:
    integer = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[a.dtype.itemsize]
    return a.dtype == b.dtype and torch.equal(a.view(integer), b.view(integer))


def poison(tensor: Tensor) -> Tensor:
    if tensor.dtype == torch.bool:
        return tensor.fill_(True)
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    return tensor.fill_(math.nan if is_inexact else torch.iinfo(tensor.dtype).max)


class PoisonedAllocations(TorchDispatchMode):
    """Makes `torch.empty` give NaN. Otherwise it may hand out the freed buffer of a right result."""

    def __torch_dispatch__(
        self,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        return poison(result) if func.overloadpacket in _UNINITIALISED else result


def map_floats(inputs: Inputs, change: Callable[[Tensor], Tensor]) -> Inputs:
    return inputs | {name: change(t) for name, t in tensors_in(inputs).items() if t.is_floating_point()}
