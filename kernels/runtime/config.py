"""Kernel configs: tile sizes, warps and stages.

A config is a named tuple, in which a field's annotation may list the values that it allows. A heuristic picks
one from the shapes. `configured` then replaces fields: by a winner that `kcli tune` stored, and by overrides.

    with override(DecodeConfig, block_n=64, num_stages=2):
        paged_decode(...)
"""

import functools
import typing
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, NamedTuple, TypeVar

import torch

from kcli.kernels.runtime import winners
from kcli.kernels.runtime.integers import next_power_of_2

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


class Site(NamedTuple):
    """A place where a config is chosen. Calls with an equal `problem` share a winner."""

    config_type: type
    problem: str | None  # None in an override for all of them


class _Override(NamedTuple):
    site: Site
    field: str
    value: object


# Part of every launch cache's key. It is not thread-local, since autograd runs backward in another thread.
overrides: tuple[object, ...] = ()
_watchers: list[dict[Site, Any]] = []


def configured(config: Config, device: torch.device | None, /, **problem: object) -> Config:
    """The heuristic's config, with the fields of the winner stored for this device and problem, if any.

    `problem` names what decides which config is right and fast, such as a head size and a dtype.
    """
    folder = winners.chosen_folder()
    stored = _stored_fields(folder, type(config), device) if folder and device else {}
    if not (stored or overrides):
        return config
    text = " ".join(f"{name}={value}".replace(" ", "") for name, value in problem.items())
    site = Site(type(config), text.replace("torch.", ""))
    fields, matching = dict(stored.get(site.problem, {})), (site, Site(type(config), None))
    fields |= {o.field: o.value for o in overrides if isinstance(o, _Override) and o.site in matching}
    config = config._replace(**fields)
    for watcher in _watchers:
        watcher[site] = config
    return config


@functools.cache
def _stored_fields(folder: str, config_type: type, device: torch.device) -> dict[str | None, dict[str, Any]]:
    try:
        file = winners.winners_file(folder, config_type, device)
    except (TypeError, OSError):  # a type without a source file, as in a notebook, was never tuned
        return {}
    own = [
        winner for winner in winners.usable_winners(file) if winner.config == winners.type_name(config_type)
    ]
    try:
        for winner in own:
            check_fields(config_type, winner.fields)
    except ValueError as error:
        winners.ignore(file.path, str(error))
        return {}
    return {winner.problem: winner.fields for winner in own}


@contextmanager
def override(config_type: type, problem: str | None = None, /, **fields: object) -> Iterator[None]:
    """Replace these fields in every config of the type, in the whole process. An inner override wins."""
    check_fields(config_type, fields)
    with _appended(*(_Override(Site(config_type, problem), *item) for item in fields.items())):
        yield


@contextmanager
def watched_sites() -> Iterator[dict[Site, Any]]:
    """Collects the config that each site takes."""
    _watchers.append({})
    try:
        with _appended(object()):  # no cached launch has this key, so each is prepared anew
            yield _watchers[-1]
    finally:
        _watchers.pop()


@contextmanager
def _appended(*items: object) -> Iterator[None]:
    global overrides
    outer = overrides
    overrides += items
    try:
        yield
    finally:
        overrides = outer


@functools.cache
def allowed_values(config_type: type) -> dict[str, Sequence[Any]]:
    """Of the fields whose annotations list them."""
    hints = typing.get_type_hints(config_type, include_extras=True)
    listed = {field: getattr(hint, "__metadata__", [None])[0] for field, hint in hints.items()}
    return {field: values for field, values in listed.items() if isinstance(values, tuple | list | range)}


def check_fields(config_type: Any, fields: Mapping[str, object]) -> None:
    name, allowed = config_type.__name__, allowed_values(config_type)
    for field, value in fields.items():
        if field not in config_type._fields:
            raise ValueError(f"{name} has no field {field}, only {', '.join(config_type._fields)}")
        if field in allowed and not _is_among(value, allowed[field]):
            raise ValueError(f"{name}.{field} is {value!r}, but must be {_describe(allowed[field])}")


def _is_among(value: object, values: Sequence[Any]) -> bool:
    if isinstance(values, range):  # for anything but an int, `in` would walk all of it
        return type(value) is int and value in values
    return any(type(value) is type(allowed) and value == allowed for allowed in values)


def _describe(values: Sequence[Any]) -> str:
    shown = values if len(values) <= 16 else (*values[:3], "…", values[-1])
    return f"one of {', '.join(map(str, shown))}"
