"""How the kernels stand against their peers: over all cases, and in each case that a peer wins."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kcli.core.spelling import describe
from kcli.report.cells import grouped, mebibytes, number, words
from kcli.report.table import Section
from kcli.report.timings import case_options, flag_key, time_cell
from kcli.results.schema import Row

_COSTS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "host µs": ("host_us", number),
    "extra MiB": ("peak_memory_bytes", mebibytes),
}


class _Duel(NamedTuple):
    own: Row
    peer: Row
    speedup: float


def standing_sections(rows: Sequence[Row]) -> list[Section]:
    """Of one device and tag, with one row for each case, mode and provider."""
    races = grouped(rows, lambda r: (r.kernel, r.stage, r.mode, describe(r.params), r.extra.get("model")))
    duels = [
        _Duel(own, peer, peer.median_us / own.median_us)
        for race in races
        for own in race
        for peer in race
        if (own.role, peer.role) == ("kernel", "peer") and own.median_us and peer.median_us
    ]
    duels.sort(key=lambda duel: (duel.own.kernel, duel.own.stage or "", duel.own.mode))
    if not duels:
        return []
    lost, cheaper = _lost([duel for duel in duels if duel.speedup < 1]), _cheaper(duels)
    return [_overall(duels), lost, *([cheaper] if cheaper.rows else [])]


def _overall(duels: Sequence[_Duel]) -> Section:
    columns = ("kernel", "mode", "peer", "cases", "peer wins", "least", "mean", "most")
    subtitle = "Speed-ups over each peer, in the cases that both ran. The mean is geometric."
    section = Section("Against each peer", columns, [], 3, subtitle)
    for group in _by_peer(duels):
        (own, peer, _), speedups = group[0], [duel.speedup for duel in group]
        counts = (len(group), sum(speedup < 1 for speedup in speedups))
        spread = (min(speedups), statistics.geometric_mean(speedups), max(speedups))
        cells = (*map(str, counts), *(f"{number(speedup)}×" for speedup in spread))
        section.rows.append((_name(own), own.mode, peer.provider, *cells))
    return section


def _lost(duels: Sequence[_Duel]) -> Section:
    columns = ("kernel", "mode", "options", "peer", "own µs", "peer's µs", "speed-up")
    subtitle = "Every case in which a peer's median is the lower, by however little."
    section = Section("Where a peer wins", columns, [], 4, subtitle if duels else "In none of these cases.")
    for own, peer, speedup in duels:
        times = (time_cell(own), time_cell(peer), f"{speedup:.3f}×")
        section.rows.append((_name(own), own.mode, case_options(own), peer.provider, *times))
    remarks = (f"{peer.kernel}, {peer.provider}: {peer.note}" for _, peer, _ in duels if peer.note)
    key = flag_key([row for duel in duels for row in (duel.own, duel.peer)])
    section.notes = list(filter(None, [key, *dict.fromkeys(remarks)]))
    return section


def _cheaper(duels: Sequence[_Duel]) -> Section:
    columns = ("kernel", "mode", "peer", "cost", "widest gap at", "cases", "own", "peer's")
    subtitle = "Host time and memory, where a peer's is the lower, by however little."
    section = Section("Where a peer costs less", columns, [], 5, subtitle)
    for group in _by_peer(duels):
        for cost, (column, show) in _COSTS.items():
            pairs = [(getattr(own, column), getattr(peer, column), own) for own, peer, _ in group]
            measured = [pair for pair in pairs if None not in pair[:2]]
            if lost := [pair for pair in measured if pair[1] < pair[0]]:
                ours, theirs, own = max(lost, key=lambda pair: pair[0] - pair[1])
                names = (_name(own), own.mode, group[0].peer.provider, cost, case_options(own))
                section.rows.append((*names, f"{len(lost)} of {len(measured)}", show(ours), show(theirs)))
    return section


def _by_peer(duels: Sequence[_Duel]) -> list[list[_Duel]]:
    return grouped(duels, lambda duel: (_name(duel.own), duel.own.mode, duel.peer.provider))


def _name(row: Row) -> str:
    return words(row.kernel, row.stage)
