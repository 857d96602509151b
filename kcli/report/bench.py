"""One case's rows as a table: a line for each provider."""

from collections.abc import Sequence

from kcli.core.spelling import describe
from kcli.core.statuses import RACED_ROLES
from kcli.report.cells import (
    TUNED,
    figures_text,
    grouped,
    heading,
    mebibytes,
    method_words,
    number,
    percent,
    words,
)
from kcli.report.table import Section
from kcli.results.schema import Row

_BENCH_COLUMNS = (
    "provider", "median\nµs", "p20\nµs", "p80\nµs", "host\nµs", "extra\nMiB", "GB/s", "TFLOP\n/s",
    "of\nceiling", "speed-\nup",
)  # fmt: skip
_FLAGS = {
    "noisy": "noisy: the time ran out before the median was steady",
    "throttled": "throttled: the GPU lowered its clock during timing",
    "launch-gaps": "launch gaps: it makes the GPU wait for the host, and that is in its time",
    "above-ceiling": "ABOVE THE CEILING: faster than this device can be, so distrust it",
}


def bench_sections(rows: Sequence[Row]) -> list[Section]:
    sections = []
    for group in grouped(rows, lambda row: (row.kernel, row.stage, row.mode, describe(row.params))):
        first = group[0]
        title = words(
            f"{words(first.kernel, first.stage, first.mode)} on {first.device}",
            method_words(first.timing_method),
            first.tag and f"({first.tag})",
        )
        notes = [f"{row.provider}: {remarks}" for row in group if (remarks := _remarks(row))]
        notes += _against_unraced(group)
        notes += [
            f"Checked against float64 only in {part}." for part in {row.checked_part for row in group} if part
        ]
        commands = [row.extra["repeat"] for row in group if "repeat" in row.extra]
        table = [_bench_cells(row) for row in group]
        sections.append(
            Section(
                title,
                _BENCH_COLUMNS,
                table,
                1,
                heading(first.params, first.extra.get("defaults", {})),
                notes,
                commands,
            )
        )
    return sections


def _against_unraced(rows: Sequence[Row]) -> list[str]:
    return [
        f"{row.provider} runs at {other.median_us / row.median_us:.2f}× the speed of {other.provider}."
        for row in rows
        for other in rows
        if row.role == "kernel" and other.role not in RACED_ROLES and row.median_us and other.median_us
    ]


def _bench_cells(row: Row) -> Sequence[str]:
    if row.status != "ok":
        return (row.provider, row.status, *[""] * (len(_BENCH_COLUMNS) - 2))
    times = map(number, (row.median_us, row.p20_us, row.p80_us, row.host_us))
    rates = map(number, (row.gb_per_s, row.tflop_per_s))
    speedup = number(row.speedup) + ("×" if row.speedup else "") if row.role in RACED_ROLES else row.role
    return (
        row.provider,
        *times,
        mebibytes(row.peak_memory_bytes),
        *rates,
        percent(row.ceiling_share),
        speedup,
    )


def _remarks(row: Row) -> str:
    if row.status != "ok":
        return row.reason or row.status
    paths = row.extra.get("paths", {})
    tried = ", ".join(
        f"{path} {t.split(':')[0] if isinstance(t, str) else number(t)}" for path, t in paths.items()
    )
    remarks = [
        row.note,
        TUNED if row.role == "kernel" and "tuned" in row.extra else None,
        f"the best of its paths ({tried})" if row.extra.get("path") else None,
        figures_text(row.extra.get("figures", {})),
        *(_FLAGS[flag] for flag in row.flags),
    ]
    return "; ".join(filter(None, remarks))
