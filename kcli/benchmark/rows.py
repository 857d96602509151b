"""From a finished race to its rows: one a provider, with rates, ceilings and speed-ups."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kcli.benchmark.environment import library_versions
from kcli.benchmark.race import ProviderState, Race
from kcli.core.statuses import RACED_ROLES
from kcli.results.schema import Row

CEILING_TOLERANCE = 1.02  # the ceiling is a measurement too
# Of paths that all failed, the one to report.
_BY_GRAVITY = ("ok", "wrong", "crashed", "timeout", "oom", "unsupported", "skipped", "missing")


class Ceilings(NamedTuple):
    bytes_per_second: float
    flops_per_second: float


def make_rows(
    race: Race, blank: Callable[..., Row], ceilings: Ceilings, repeat: Callable[[str, int], str]
) -> list[Row]:
    """`blank` makes a row with the columns that the whole race shares.

    `repeat` gives the command that checks a provider again at a seed.
    """
    by_provider: dict[str, dict[str | None, Row]] = {}
    for state in race.states:
        provider = state.provider
        row = blank(
            provider=provider.name,
            role=provider.role,
            status=state.status,
            reason=state.reason,
            note=provider.spec.note or None,
            versions=library_versions(provider.spec.requires),
        )
        if state.status == "wrong" and state.seed is not None:
            row.extra["repeat"] = repeat(provider.name, state.seed)
        _add_measurements(row, state)
        _add_rates(row, race, ceilings)
        by_provider.setdefault(provider.name, {})[provider.path] = row
    rows = [_best_path(paths) for paths in by_provider.values()]

    times = {row.provider: row.median_us for row in rows if row.median_us and row.role in RACED_ROLES}
    for row in rows:
        others = [time for provider, time in times.items() if provider != row.provider]
        if row.provider in times and others:
            row.speedup = min(others) / times[row.provider]
    return rows


def _add_measurements(row: Row, state: ProviderState) -> None:
    if not (sampler := state.sampler):
        return
    row.samples_us = sampler.samples_us
    row.p20_us, row.median_us, row.p80_us = map(float, np.percentile(row.samples_us, (20, 50, 80)))
    row.host_us, row.peak_memory_bytes, row.flags = sampler.host_us, sampler.peak_memory, sampler.flags
    row.extra["calls_per_sample"] = sampler.calls_per_sample
    if verdict := state.verdict:
        row.max_error, row.margin, row.checked_part = verdict.max_error, verdict.margin, verdict.part
        if verdict.figures:
            row.extra["figures"] = verdict.figures


def _add_rates(row: Row, race: Race, ceilings: Ceilings) -> None:
    if not row.median_us:
        return
    seconds, shares = row.median_us / 1e6, []
    if moved := _work(race, race.stage.bytes_moved, race.stage.backward_bytes_moved):
        row.gb_per_s = moved / seconds / 1e9
        shares.append(moved / seconds / ceilings.bytes_per_second)
    if flops := _work(race, race.stage.flops, race.stage.backward_flops):
        row.tflop_per_s = flops / seconds / 1e12
        shares.append(flops / seconds / ceilings.flops_per_second)
    row.ceiling_share = max(shares, default=None)
    row.extra["ceilings"] = ceilings._asdict()
    if row.role != "floor" and any(share > CEILING_TOLERANCE for share in shares):
        row.flags.append("above-ceiling")


def _work(
    race: Race, forward: Callable[[Any], int] | None, backward: Callable[[Any], int] | None
) -> int | None:
    counts = {"forward": [forward], "backward": [backward], "full": [forward, backward]}[race.mode]
    return sum(count(race.case) for count in counts if count) if all(counts) else None


def _best_path(paths: dict[str | None, Row]) -> Row:
    best = min(
        paths, key=lambda path: (_BY_GRAVITY.index(paths[path].status), paths[path].median_us or math.inf)
    )
    row = paths[best]
    if best is None:
        return row
    tried = {path: r.median_us or f"{r.status}: {r.reason}" for path, r in paths.items()}
    return dataclasses.replace(row, extra=row.extra | {"path": best, "paths": tried})
