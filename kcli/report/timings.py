"""Many cases' rows as one table: a line for each case, and a column for each provider."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from kcli.core.spelling import brief_value, describe, format_value, sort_key
from kcli.core.statuses import FAULTS, RACED_ROLES
from kcli.report.cells import TUNED, grouped, heading, mebibytes, method_words, number, percent, words
from kcli.report.table import Section
from kcli.results.schema import Row

_MOST_FIELD_COLUMNS = 4  # in a terminal; beyond it, one column names them all
_MOST_FAULTS = 10
_FLAG_MARKS = {"noisy": "~", "throttled": "*", "launch-gaps": "+", "above-ceiling": "!"}

Fields = Mapping[str, Any]
Line = Mapping[str, Row]


def timing_sections(rows: Sequence[Row], narrow: bool = True) -> list[Section]:
    """Where rows repeat a case, the last one is shown."""
    return [_section(group, narrow) for group in _tables(rows)]


def repeatable_sections(rows: Sequence[Row]) -> list[Section]:
    """For a page: each case as the options that repeat it, with the kernel's own costs beside its time."""
    return [_repeatable_section(group) for group in _tables(rows)]


def case_options(row: Row) -> str:
    """As they are typed, but for those at their defaults."""
    defaults = row.extra.get("defaults", {})
    changed = {k: v for k, v in row.params.items() if k not in defaults or v != defaults[k]}
    if row.seed:
        changed["seed"] = row.seed
    typed = (f"--{k.replace('_', '-')} {shlex.quote(format_value(v))}" for k, v in changed.items())
    return " ".join(typed) or "(none)"


def time_cell(row: Row | None) -> str:
    if not row or row.median_us is None:
        return row.status if row and row.status in FAULTS else "-"
    return "".join(_FLAG_MARKS.get(flag, "") for flag in row.flags) + number(row.median_us)


def flag_key(rows: Sequence[Row]) -> str:
    flags = {flag for row in rows for flag in row.flags}
    key = ", ".join(f"{mark} {flag}" for flag, mark in _FLAG_MARKS.items() if flag in flags)
    return key and f"Flags: {key}."


def with_model(params: Fields, model: str | None) -> Fields:
    return {"model": model, **params} if model else params


def split_fields(cases: Sequence[Fields]) -> tuple[dict[str, Any], list[str]]:
    """The fields that all cases share, and the names of the others."""
    names = sorted({name for case in cases for name in case}, key=lambda name: (name != "model", name))
    values = {name: {format_value(case.get(name)) for case in cases} for name in names}
    shared = {name: cases[0].get(name) for name in names if len(values[name]) == 1}
    return shared, [name for name in names if name not in shared]


def _tables(rows: Sequence[Row]) -> list[list[Row]]:
    return grouped(rows, lambda r: (r.kernel, r.stage, r.mode, r.device, r.timing_method, r.tag))


class _Table:
    """One stage in one mode. Each line holds a case's rows, by provider."""

    def __init__(self, rows: Sequence[Row]) -> None:
        lines = [{row.provider: row for row in line} for line in grouped(rows, _identity)]
        leaders = list(map(_leader, lines))
        self.rows = [row for line in lines for row in line.values()]
        self.shared, differing = split_fields(list(map(_fields, leaders)))
        if all("model_fields" in row.extra for row in leaders):  # the model's name says these
            differing = [
                name for name in differing if any(name not in r.extra["model_fields"] for r in leaders)
            ]
        self.differing = sorted(differing, key=lambda name: name == rows[0].extra.get("axis"))
        self.lines = sorted(
            lines, key=lambda line: [sort_key(_fields(_leader(line)).get(name)) for name in self.differing]
        )
        tried = [row for row in self.rows if row.status not in ("missing", "skipped")]
        tried.sort(key=lambda row: (row.role != "kernel", row.role not in RACED_ROLES))
        self._providers = list(dict.fromkeys(row.provider for row in tried))
        self._has_speedups = any(map(_speedup, lines))
        self._figure_names = list(dict.fromkeys(name for line in lines for name in _own_figures(line)))
        self.columns = [*self._providers, *(["speed-up"] if self._has_speedups else []), *self._figure_names]
        self.notes = _notes(self.rows, self.differing, self._has_speedups)
        self.repeats = [row.extra["repeat"] for row in self.rows if "repeat" in row.extra][:_MOST_FAULTS]

    def cells(self, line: Line) -> list[str]:
        own = _own_figures(line)
        return [
            *(time_cell(line.get(provider)) for provider in self._providers),
            *([_speedup(line) or "-"] if self._has_speedups else []),
            *(f"{own[name]:.3g}" if name in own else "-" for name in self._figure_names),
        ]


def _section(rows: Sequence[Row], narrow: bool) -> Section:
    first, table = rows[0], _Table(rows)
    as_one = narrow and len(table.differing) > _MOST_FIELD_COLUMNS
    headings = ["case"] if as_one else table.differing
    cells: list[Sequence[str]] = []
    defaults = first.extra.get("defaults", {})
    for line in table.lines:
        case = {name: _fields(_leader(line)).get(name) for name in table.differing}
        labels = ["-" if value is None else brief_value(value) for value in case.values()]
        cells.append([*([heading(case, defaults) or "defaults"] if as_one else labels), *table.cells(line)])
    title = words(
        first.kernel,
        first.stage,
        first.mode,
        f"on {first.device}",
        method_words(first.timing_method),
        first.tag and f"({first.tag})",
    )
    columns = [*headings, *table.columns]
    return Section(
        title, columns, cells, len(headings), heading(table.shared, defaults), table.notes, table.repeats
    )


def _repeatable_section(rows: Sequence[Row]) -> Section:
    first, table = rows[0], _Table(rows)
    cells: list[Sequence[str]] = []
    for line in table.lines:
        own = _leader(line)
        costs = (percent(own.ceiling_share), number(own.host_us), mebibytes(own.peak_memory_bytes))
        cells.append([case_options(own), *table.cells(line), *costs])
    columns = ["OPTIONS", *table.columns, "of ceiling", "host µs", "extra MiB"]
    notes = [*table.notes, f"The last three columns are {_leader(table.lines[0]).provider}'s."]
    timing = ["--timing", "graph"] if method_words(first.timing_method) else []
    command = shlex.join(["kcli", "bench", first.kernel, "--mode", first.mode, *timing, "OPTIONS"])
    title = f"{words(first.kernel, first.stage)}, {first.mode}"
    return Section(title, columns, cells, 1, "", notes, [command, *table.repeats])


def _leader(line: Line) -> Row:
    return min(line.values(), key=lambda row: row.role != "kernel")


def _fields(row: Row) -> Fields:
    return with_model(row.params, row.extra.get("model"))


def _identity(row: Row) -> str:
    return describe(dict(sorted(_fields(row).items())))


def _speedup(line: Line) -> str | None:
    own, peers = (
        [row.median_us for row in line.values() if row.role == role and row.median_us]
        for role in ("kernel", "peer")
    )
    return f"{number(min(peers) / own[0])}×" if own and peers else None


def _own_figures(line: Line) -> dict[str, float]:
    """What the plugin reports of the kernel under test, such as the accuracy that its speed costs."""
    return next((row.extra.get("figures", {}) for row in line.values() if row.role == "kernel"), {})


def _notes(rows: Sequence[Row], differing: Sequence[str], speedups: bool) -> list[str]:
    notes = [
        words("Median µs a call.", "The speed-up is over the best peer." if speedups else "", flag_key(rows))
    ]
    for own in grouped(rows, lambda row: row.provider):
        if remarks := _remarks(own):
            notes.append(f"{own[0].provider}: {remarks}")
    faults = [row for row in rows if row.status in FAULTS]
    for row in faults[:_MOST_FAULTS]:
        case = describe({name: _fields(row).get(name) for name in differing}, brief=True)
        notes.append(f"{words(row.provider, row.status, case and f'at {case}')}: {row.reason}")
    if len(faults) > _MOST_FAULTS:
        notes.append(f"And {len(faults) - _MOST_FAULTS:,} more failures; --format csv gives every reason.")
    if any(row.checked_part for row in rows):
        notes.append("The large cases were checked against float64 only in part.")
    return notes


def _remarks(rows: Sequence[Row]) -> str:
    """On one provider: what a reader must know of its times, and why it has none in some cases."""
    remarks = [None if rows[0].role in RACED_ROLES else f"a {rows[0].role}, not a peer"]
    remarks += dict.fromkeys(row.note for row in rows if row.status == "ok")
    remarks += [TUNED] if any(row.role == "kernel" and "tuned" in row.extra for row in rows) else []
    left = [row for row in rows if row.status not in ("ok", *FAULTS)]
    if left and left[0].status == "unsupported":
        remarks.append(f"does not take {len(left):,} case(s); in the first, {left[0].reason}")
    elif left:
        remarks.append(left[0].reason)
    return "; ".join(filter(None, remarks))
