"""What a command and its worker send each other. Cases travel as their fields."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kcli.benchmark.bench import Settings
from kcli.core.registry import Source

ProviderKey = tuple[str, str | None]
"""A provider's name, and its path."""


class Fault(NamedTuple):
    status: str
    reason: str


@dataclass(frozen=True)
class Start:
    """The first request. It is answered by `Ready`."""

    server: str
    """The class that answers the others, as "module:name"."""
    source: Source
    settings: Settings
    log_level: int


@dataclass(frozen=True)
class Ready:
    device: str
    timing_method: str
    code: str
    tuned: str | None = None


@dataclass(frozen=True)
class Probe:
    """Answered by a `Bound`."""

    cases: Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Measure:
    """One race. It is answered by its rows."""

    params: Mapping[str, Any]
    stage: str | None
    mode: str
    provider_names: Sequence[str]
    labels: Mapping[str, Any]
    stopped: Mapping[ProviderKey | None, Fault]
    """Providers that hung or killed an earlier worker. They are not run again. None stands for all."""


@dataclass(frozen=True)
class Turn:
    """Names the provider that the worker runs next. None is kcli's own code, or the plugin's."""

    key: ProviderKey | None


@dataclass(frozen=True)
class Activity:
    """What the worker does next, for the progress bar."""

    text: str


@dataclass(frozen=True)
class GivingUp:
    """Sent in place of an answer by a worker that can do no more."""

    reason: str
