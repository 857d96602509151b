"""What `tune` asks of its worker."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kcli.benchmark.paired import Ratio
from kcli.core.configs import Site, winners
from kcli.sweep.messages import Fault
from kcli.tune.candidates import Candidate


@dataclass(frozen=True)
class Survey:
    """Answered by a `Ground`."""

    params: Mapping[str, Any]
    mode: str


class Ground(NamedTuple):
    sites: dict[Site, Any]
    """With the heuristic's configs."""
    space: Any
    files: dict[type, winners.WinnersFile]


@dataclass(frozen=True)
class Heat:
    """One race. It is answered by an `Outcome` for each candidate."""

    params: Mapping[str, Any]
    mode: str
    candidates: Sequence[Candidate]
    """The others are compared with the first."""
    stopped: Mapping[int, Fault]
    """By position, those that hung or killed an earlier worker."""
    is_final: bool


class Outcome(NamedTuple):
    status: str
    """Beside a row's: `too large` for an SM, and `repeated` if it launches just what another does."""
    reason: str | None = None
    median_us: float | None = None
    ratio: Ratio | None = None
