"""Kernel configs: tile sizes, warps and stages.

A config is a named tuple, in which each field's annotation lists the values that it allows. A function
marked `@heuristic` picks one from the shapes. `override` replaces some of its fields:

    with override(DecodeConfig, block_n=64, num_stages=2):
        paged_decode(...)
"""

import functools
import typing
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, NamedTuple, ParamSpec, TypeVar

from kcli.kernels.runtime.integers import next_power_of_2

P = ParamSpec("P")
Config = TypeVar("Config", bound=NamedTuple)


def powers_of_2(first: int, last: int) -> tuple[int, ...]:
    return tuple(first << step for step in range((last // first).bit_length()))


MIN_MMA_SIDE = 16  # of a tile in `tl.dot`

MmaSide = Annotated[int, powers_of_2(MIN_MMA_SIDE, 256)]
Warps = Annotated[int, powers_of_2(1, 16)]
Stages = Annotated[int, range(1, 9)]
MaxRegisters = Annotated[int | None, (None, *range(64, 256))]


def mma_side(size: int) -> int:
    """The size, padded to a side that `tl.dot` takes."""
    return max(MIN_MMA_SIDE, next_power_of_2(size))


class _Override(NamedTuple):
    config_type: type
    field: str
    value: int | None


# Part of every launch cache's key. It is not thread-local, since autograd runs backward in another thread.
overrides: tuple[_Override, ...] = ()


def allowed_values(config_type: type) -> dict[str, Sequence[Any]]:
    hints = typing.get_type_hints(config_type, include_extras=True)
    return {field: typing.get_args(hint)[1] for field, hint in hints.items()}


@contextmanager
def override(config_type: type, **fields: int | None) -> Iterator[None]:
    """Replace these fields in every config of the type, in the whole process. An inner override wins."""
    global overrides
    name, allowed = config_type.__name__, allowed_values(config_type)
    for field, value in fields.items():
        if field not in allowed:
            raise ValueError(f"{name} has no field {field}, only {', '.join(allowed)}")
        if not _is_among(value, allowed[field]):
            raise ValueError(f"{name}.{field} is {value!r}, but must be {_describe(allowed[field])}")
    outer = overrides
    overrides += tuple(_Override(config_type, field, value) for field, value in fields.items())
    try:
        yield
    finally:
        overrides = outer


def _is_among(value: object, values: Sequence[Any]) -> bool:
    # For anything but an int, `in` would walk a whole range.
    return value in values if type(value) is int else value is None and values[0] is None


def _describe(values: Sequence[Any]) -> str:
    shown = values if len(values) <= 16 else (*values[:3], "…", values[-1])
    return f"one of {', '.join(map(str, shown))}"


def configured(config: Config) -> Config:
    """The config with its overridden fields replaced. The others stay as they were chosen."""
    fields = {item.field: item.value for item in overrides if item.config_type is type(config)}
    return config._replace(**fields)


def heuristic(choose: Callable[P, Config]) -> Callable[P, Config]:
    """For a function that chooses a config: its result is `configured`."""

    @functools.wraps(choose)
    def chosen(*args: P.args, **kwargs: P.kwargs) -> Config:
        return configured(choose(*args, **kwargs))

    return chosen
