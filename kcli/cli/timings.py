"""Many cases' rows as one table: a line for each case, and a column for each provider."""

from collections.abc import Mapping, Sequence
from typing import Any

from kcli.cli.output import Section
from kcli.cli.wording import grouped, number, words
from kcli.results.schema import Row
from kcli.spelling import describe, format_value, sort_key
from kcli.statuses import FAULTS

_MOST_FIELD_COLUMNS = 4  # in a terminal; beyond it, one column names them all
_MOST_FAULTS = 10
_FLAG_MARKS = {"noisy": "~", "throttled": "*", "launch-gaps": "+", "above-ceiling": "!"}

Fields = Mapping[str, Any]


def timing_sections(rows: Sequence[Row], narrow: bool = True) -> list[Section]:
    """Where rows repeat a case, the last one is shown."""
    groups = grouped(rows, lambda r: (r.kernel, r.stage, r.mode, r.device, r.timing_method, r.tag))
    return [_section(group, narrow) for group in groups]


def with_model(params: Fields, model: str | None) -> Fields:
    return {"model": model, **params} if model else params


def split_fields(cases: Sequence[Fields]) -> tuple[dict[str, Any], list[str]]:
    """The fields that all cases share, and the names of the others."""
    names = sorted({name for case in cases for name in case}, key=lambda name: (name != "model", name))
    values = {name: {format_value(case.get(name)) for case in cases} for name in names}
    shared = {name: cases[0].get(name) for name in names if len(values[name]) == 1}
    return shared, [name for name in names if name not in shared]


def _section(rows: Sequence[Row], narrow: bool) -> Section:
    first = rows[0]
    lines = [{row.provider: row for row in line} for line in grouped(rows, _identity)]
    leaders = [next(iter(line.values())) for line in lines]
    cases = [_fields(row) for row in leaders]
    shared, differing = split_fields(cases)
    if all("model_fields" in row.extra for row in leaders):  # the model's name says these
        differing = [name for name in differing if any(name not in r.extra["model_fields"] for r in leaders)]
    differing.sort(key=lambda name: name == first.extra.get("axis"))

    shown = [row for line in lines for row in line.values()]
    tried = [row for row in shown if row.status not in ("missing", "skipped")]
    tried.sort(key=lambda row: (row.role != "kernel", row.role == "floor"))
    providers = list(dict.fromkeys(row.provider for row in tried))
    has_speedups = any(map(_speedup, lines))
    figure_names = list(dict.fromkeys(name for line in lines for name in _own_figures(line)))
    as_one = narrow and len(differing) > _MOST_FIELD_COLUMNS
    table: list[Sequence[str]] = []
    for case, line in sorted(
        zip(cases, lines, strict=True), key=lambda pair: [sort_key(pair[0].get(name)) for name in differing]
    ):
        if as_one:
            labels = [describe({name: case.get(name) for name in differing})]
        else:
            labels = ["-" if case.get(name) is None else format_value(case[name]) for name in differing]
        times = [_cell(line.get(provider)) for provider in providers]
        own = _own_figures(line)
        figures = [f"{own[name]:.3g}" if name in own else "-" for name in figure_names]
        table.append([*labels, *times, *([_speedup(line) or "-"] if has_speedups else []), *figures])

    headings = ["case"] if as_one else differing
    columns = [*headings, *providers, *(["speed-up"] if has_speedups else []), *figure_names]
    title = words(first.kernel, first.stage, first.mode, f"on {first.device}", first.tag and f"({first.tag})")
    commands = [row.extra["repeat"] for row in shown if "repeat" in row.extra][:_MOST_FAULTS]
    notes = _notes(shown, differing, has_speedups)
    return Section(title, columns, table, len(headings), describe(shared), notes, commands)


def _fields(row: Row) -> Fields:
    return with_model(row.params, row.extra.get("model"))


def _identity(row: Row) -> str:
    return describe(dict(sorted(_fields(row).items())))


def _cell(row: Row | None) -> str:
    if not row or row.median_us is None:
        return row.status if row and row.status in FAULTS else "-"
    return "".join(_FLAG_MARKS.get(flag, "") for flag in row.flags) + number(row.median_us)


def _speedup(line: Mapping[str, Row]) -> str | None:
    own, peers = (
        [row.median_us for row in line.values() if row.role == role and row.median_us]
        for role in ("kernel", "peer")
    )
    return f"{number(min(peers) / own[0])}×" if own and peers else None


def _own_figures(line: Mapping[str, Row]) -> dict[str, float]:
    """What the plugin reports of the kernel under test, such as the accuracy that its speed costs."""
    return next((row.extra.get("figures", {}) for row in line.values() if row.role == "kernel"), {})


def _notes(rows: Sequence[Row], differing: Sequence[str], speedups: bool) -> list[str]:
    flags = {flag for row in rows for flag in row.flags}
    key = ", ".join(f"{mark} {flag}" for flag, mark in _FLAG_MARKS.items() if flag in flags)
    notes = [
        words(
            "Median µs a call.",
            "The speed-up is over the best peer." if speedups else "",
            key and f"Flags: {key}.",
        )
    ]
    for own in grouped(rows, lambda row: row.provider):
        if remarks := _remarks(own):
            notes.append(f"{own[0].provider}: {remarks}")
    faults = [row for row in rows if row.status in FAULTS]
    for row in faults[:_MOST_FAULTS]:
        case = describe({name: _fields(row).get(name) for name in differing})
        notes.append(f"{words(row.provider, row.status, case and f'at {case}')}: {row.reason}")
    if len(faults) > _MOST_FAULTS:
        notes.append(f"And {len(faults) - _MOST_FAULTS:,} more failures; --format csv gives every reason.")
    if any(row.checked_part for row in rows):
        notes.append("The large cases were checked in part.")
    return notes


def _remarks(rows: Sequence[Row]) -> str:
    """On one provider: what a reader must know of its times, and why it has none in some cases."""
    remarks = ["a floor, not a peer" if rows[0].role == "floor" else None]
    remarks += dict.fromkeys(row.note for row in rows if row.status == "ok")
    left = [row for row in rows if row.status not in ("ok", *FAULTS)]
    if left and left[0].status == "unsupported":
        remarks.append(f"does not take {len(left):,} case(s); in the first, {left[0].reason}")
    elif left:
        remarks.append(left[0].reason)
    return "; ".join(filter(None, remarks))
