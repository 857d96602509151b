"""Handling a provider's tensors so that nothing stale, unwritten or overwritten goes unseen."""

import copy
import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from kcli.api import Inputs, slice_of_wider
from kcli.core.compat import UNINITIALISED, AfterEachOperation
from kcli.core.streams import hold_stream

_ALIGNED_MARGIN = 16  # so that a kernel need not be compiled again for unaligned rows
_LATE_US = 3000


def _map(value: Any, name: str, change: Callable[[str, Tensor], Tensor]) -> Any:
    """Change each tensor, also within containers. Those in which none changes are kept as they are."""
    if isinstance(value, Tensor):
        return change(name, value)
    if isinstance(value, Mapping):
        items, label = dict(value), "{}[{!r}]"
    elif isinstance(value, list | tuple):
        items, label = dict(enumerate(value)), "{}[{}]"
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items, label = (
            {field.name: getattr(value, field.name) for field in dataclasses.fields(value)},
            "{}.{}",
        )
    else:
        return value
    changed = {key: _map(item, label.format(name, key), change) for key, item in items.items()}
    if all(changed[key] is item for key, item in items.items()):
        return value
    if isinstance(value, Mapping):
        return changed
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(changed.values())
    rebuilt = copy.copy(value)
    for key, item in changed.items():
        object.__setattr__(rebuilt, key, item)  # it may be frozen
    return rebuilt


def map_tensors(inputs: Inputs, change: Callable[[str, Tensor], Tensor]) -> Inputs:
    return {name: _map(value, name, change) for name, value in inputs.items()}


def tensors_in(inputs: Inputs) -> dict[str, Tensor]:
    """By names such as `q` and `caches[0]`."""
    found: dict[str, Tensor] = {}
    map_tensors(inputs, found.setdefault)
    return found


def duplicate(inputs: Inputs) -> Inputs:
    """A copy with the same strides, the same aliasing, and the same bytes around each view."""
    copies = copy.deepcopy(tensors_in(inputs))
    return map_tensors(inputs, lambda name, _: copies[name])


def overwrite(inputs: Inputs, fresh: Inputs) -> Inputs:
    """`fresh`'s values in the tensors of `inputs`, which defeats a cache keyed on identity or address."""
    old, new = tensors_in(inputs), tensors_in(fresh)
    if {name: _layout(t) for name, t in old.items()} != {name: _layout(t) for name, t in new.items()}:
        return duplicate(fresh)
    for name, tensor in old.items():
        storage_bytes(tensor).copy_(storage_bytes(new[name]))
    return map_tensors(fresh, lambda name, _: old[name])


def upcast(inputs: Inputs, quantised: Collection[str]) -> Inputs:
    def exact(name: str, tensor: Tensor) -> Tensor:
        is_kept = not tensor.is_floating_point() or (name in quantised and tensor.itemsize == 1)
        return tensor if is_kept else tensor.double()

    return map_tensors(inputs, exact)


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


def poison(tensor: Tensor, again: bool = False) -> Tensor:
    """`again` writes another value, so that an unwritten entry shows even where the truth is the first."""
    if tensor.dtype == torch.bool:
        return tensor.fill_(not again)
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.fill_(torch.finfo(tensor.dtype).max if again else math.nan)
    return tensor.fill_(torch.iinfo(tensor.dtype).max - again)


class PoisonedAllocations(AfterEachOperation):
    """Makes `torch.empty` give NaN. Otherwise it may hand out the freed buffer of a right result."""

    def __init__(self, again: bool) -> None:
        super().__init__()
        self._again = again

    def after(self, operation: Any, result: Any) -> None:
        if operation.overloadpacket in UNINITIALISED:
            poison(result, self._again)


def with_rows_apart(tensor: Tensor) -> Tensor:
    """Equal values, as after a slice and a transposition: only the last axis keeps its stride."""
    if tensor.ndim < 2:
        return tensor.contiguous()
    order = (*reversed(range(tensor.ndim - 1)), -1)
    return slice_of_wider(tensor.permute(order), _ALIGNED_MARGIN).permute(order)


def with_entries_apart(tensor: Tensor) -> Tensor:
    """Equal values, with NaN between them."""
    return tensor.new_full((*tensor.shape, 2), math.nan)[..., 0].copy_(tensor)


@contextmanager
def arriving_late(inputs: Inputs) -> Iterator[None]:
    """On a GPU. Work that does not wait for the current stream reads these values with their bits flipped."""
    floats = [storage_bytes(t) for t in tensors_in(inputs).values() if t.is_cuda and t.is_floating_point()]
    memories = {memory.data_ptr(): memory for memory in floats}.values()
    for memory in memories:
        memory.bitwise_not_()
    torch.cuda.synchronize()
    hold_stream(_LATE_US)
    for memory in memories:
        memory.bitwise_not_()
    yield
