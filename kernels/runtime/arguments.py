"""Checks on callers' tensors. An error names the argument, what it got and what it needs."""

import operator
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
INDEX_DTYPES = (torch.int32, torch.int64)

# Kernels take numbers as fp32. Within these bounds they can multiply and divide by them without overflow.
LARGEST_NUMBER, SMALLEST_DIVISOR = 1e30, 1e-30

Size = int | tuple[int, int]


def check_tensor(
    name: str,
    tensor: Tensor,
    shape: Sequence[int | str],
    dtypes: Sequence[torch.dtype],
    device: torch.device | None = None,
) -> None:
    """In `shape`, a number is a required size and a string names a free one."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}, but must be a tensor")
    actual = tensor.shape
    if actual != shape and not _fits(actual, shape):
        raise ValueError(f"{name} has shape {list(actual)}, but must be [{', '.join(map(str, shape))}]")
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} has dtype {tensor.dtype}, but must be {' or '.join(map(str, dtypes))}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but must be on {device} with the other tensors")


def _fits(actual: Sequence[int], shape: Sequence[int | str]) -> bool:
    if len(actual) != len(shape):
        return False
    for axis, need in enumerate(shape):  # noqa: SIM110 - a generator costs a microsecond a tensor
        if type(need) is not str and need != actual[axis]:
            return False
    return True


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """None unless autocast is on for its device."""
    device_type = "cuda" if tensor.is_cuda else "cpu"
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def autocast(argument: Any, dtype: torch.dtype) -> Any:
    """What is not a tensor of a usual dtype stays as it is, for the checks to name."""
    return argument.to(dtype) if isinstance(argument, Tensor) and argument.dtype in FLOAT_DTYPES else argument


def check_count(name: str, value: object) -> int:
    """A tensor is refused, since reading it would make the host wait for the GPU."""
    if not isinstance(value, Integral):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be an int")
    if (count := int(value)) < 0:
        raise ValueError(f"{name} is {count}, but must be at least 0")
    return count


def check_number(name: str, value: object) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be a number")
    if not abs(number := float(value)) <= LARGEST_NUMBER:
        raise ValueError(f"{name} is {value}, but must be finite, and within ±{LARGEST_NUMBER:g}")
    return number


def check_divisor(name: str, value: float, hint: str = "") -> None:
    if value < SMALLEST_DIVISOR:
        least = "" if value <= 0 else f", and at least {SMALLEST_DIVISOR:g}"
        raise ValueError(f"{name} is {value}, but must be positive{least}{hint}")


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}, but must be True or False")
    return value


def as_pair(name: str, size: Size, *, least: int) -> tuple[int, int]:
    """(query axis, key axis) from one integer or two."""
    if type(size) is int and size >= least:  # spares the slower checks
        return size, size
    rows, cols = size if isinstance(size, Sequence) and len(size) == 2 else (size, size)
    if not (hasattr(rows, "__index__") and hasattr(cols, "__index__")):
        raise TypeError(f"{name} is {size!r}, but must be an integer or a pair of integers")
    rows, cols = operator.index(rows), operator.index(cols)
    if rows < least or cols < least:
        raise ValueError(f"{name} is {size}, but must be at least {least}")
    return rows, cols


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}, but must be {' or '.join(map(repr, choices))}")


def check_writable(name: str, tensor: Tensor) -> None:
    strides = tensor.stride()
    if 0 in strides and any(step == 0 and size > 1 for step, size in zip(strides, tensor.shape, strict=True)):
        raise ValueError(f"{name} is an expanded view, but each of its elements needs its own memory")
