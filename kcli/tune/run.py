"""Tuning one case: survey, search, a fresh final race, and storing."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kcli.benchmark.bench import Settings
from kcli.core import cases
from kcli.core.configs import winners
from kcli.core.errors import InputError
from kcli.core.files import make_folder
from kcli.core.registry import LoadedPlugin
from kcli.sweep.supervisor import Worker
from kcli.tune import storing
from kcli.tune.candidates import HEURISTIC, Candidate, Knob, Moves, check_space, fields_at, parse_start
from kcli.tune.messages import Ground, Outcome, Survey
from kcli.tune.search import Search

LEAST_GAIN = 0.01  # for a winner to be stored
_HANG_SECONDS = 120


class Finalist(NamedTuple):
    role: str
    """heuristic, start, stored or best."""
    config: str
    outcome: Outcome


class Tuning(NamedTuple):
    device: str
    finalists: list[Finalist]
    tried: list[tuple[str, Outcome]]
    winner: Finalist | None
    paths: list[Path]
    ran_out: bool


def tune_case(
    plugin: LoadedPlugin,
    case: Any,
    mode: str,
    settings: Settings,
    typed_start: Sequence[str],
    seconds: float,
    report: Callable[[str], None],
    notice: Callable[[str], None],
) -> Tuning:
    if not winners.chosen_folder():
        raise InputError(f"{winners.VARIABLE} is {winners.OFF}, so there is nowhere to store a winner")
    params = dataclasses.asdict(case)
    with contextlib.closing(
        Worker("kcli.tune.worker:TuneServer", plugin.source, settings, _HANG_SECONDS)
    ) as worker:
        ready = worker.start()
        deadline = time.monotonic() + seconds
        ground: Ground = worker.ask(Survey(params, mode), report)
        moves, start = _first_steps(plugin, ground, typed_start)
        stored = storing.stored_candidate(ground)
        search = Search(worker, params, mode, moves, report)
        best = search.best_from(start or stored, deadline)
        # The best of many noisy times flatters its candidate, so only a fresh race decides.
        roles = {HEURISTIC: "heuristic"}
        for candidate, role in ((stored, "stored"), (best, "best"), (start, "start")):
            roles.setdefault(candidate, role)
        outcomes = dict(zip(roles, search.race(list(roles), is_final=True), strict=True))

    finalists = {c: Finalist(role, moves.label(c), outcomes[c]) for c, role in roles.items()}
    confirmed = [
        c for c, outcome in outcomes.items() if outcome.ratio and outcome.ratio.high < 1 - LEAST_GAIN
    ]
    winner = min(confirmed, key=lambda c: outcomes[c].ratio or (), default=None)
    paths = []
    if outcomes[HEURISTIC].status == "ok":
        fields = {site: fields_at(winner or HEURISTIC, site) for site in ground.sites}
        paths = storing.store(ground, fields, f"{plugin.name} {mode}, {cases.summarise(case)}", notice)
    tried = [(moves.label(c), o) for c, o in search.tried.items() if o.status != "repeated"]
    return Tuning(
        ready.device,
        list(finalists.values()),
        tried,
        finalists[winner] if winner else None,
        paths,
        search.ran_out,
    )


def _first_steps(plugin: LoadedPlugin, ground: Ground, typed_start: Sequence[str]) -> tuple[Moves, Candidate]:
    check_space(ground.space)
    if not (moves := Moves(ground.space, ground.sites)):
        raise InputError(f"{plugin.name} passes no config of its space through `configured` in this case")
    for file in ground.files.values():
        make_folder(file.path.parent)
    values = parse_start(typed_start, ground.space).items()
    start = (
        (Knob(site, field), value)
        for site in ground.sites
        for (kind, field), value in values
        if site.config_type is kind
    )
    return moves, frozenset(start)
