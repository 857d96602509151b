"""How checks, audits and benchmark rows read as tables."""

import collections
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from kcli.cli.output import Section
from kcli.core.spelling import describe
from kcli.core.statuses import is_failure
from kcli.report.cells import grouped, mebibytes, number, percent, tally, words
from kcli.results.schema import Row

if TYPE_CHECKING:
    from kcli.correctness.audit import Finding
    from kcli.correctness.verify import Check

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


def _figures(figures: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in figures.items())


def check_sections(checks: Sequence["Check"]) -> list[Section]:
    sections = []
    for group in grouped(checks, lambda check: (check.kernel, check.stage, check.provider)):
        first = group[0]
        counts = tally(check.status for check in group)
        title = f"{words(first.kernel, first.stage)}, provider {first.provider}: {counts}"
        section = Section(title, ("status", "margin", "case"), [], text_columns=3)
        left = [c for c in group if c.status != "ok" and not is_failure(c.status, "kernel")]
        for check in (check for check in group if check not in left):
            remark = words(check.checked_part and f"checked {check.checked_part}", _figures(check.figures))
            section.rows.append(
                (check.status, percent(check.margin), words(check.case, remark and f"({remark})"))
            )
            if is_failure(check.status, "kernel"):
                section.notes.append(f"{check.status} at {check.case}: {check.reason}")
                section.commands.append(check.repeat)
        reasons = collections.Counter(check.reason for check in left)
        section.notes += [f"{count} not run ({reason})" for reason, count in reasons.items()]
        sections.append(section)
    if any(check.margin is not None for check in checks):
        sections[-1].notes.append("The margin is the share of the allowed error that was not used.")
    return sections


def audit_sections(findings: Sequence["Finding"]) -> list[Section]:
    sections = []
    for group in grouped(findings, lambda finding: (finding.kernel, finding.stage)):
        dtypes = list(dict.fromkeys(finding.dtype for finding in group))
        title = f"{words(group[0].kernel, group[0].stage)} audit: {tally(f.status for f in group)}"
        section = Section(
            title, ("wrong kernel", *(dtype or "status" for dtype in dtypes)), [], 1 + len(dtypes)
        )
        for across in grouped(group, lambda finding: finding.mutant):
            statuses = {finding.dtype: finding.status for finding in across}
            section.rows.append((across[0].mutant, *(statuses.get(dtype, "-") for dtype in dtypes)))
        section.notes = [
            f"{f.status}: {words(f.mutant, f.dtype and f'({f.dtype})', f.case)}: {f.reason}"
            for f in group
            if f.status != "caught"
        ]
        sections.append(section)
    return sections


def bench_sections(rows: Sequence[Row]) -> list[Section]:
    sections = []
    for group in grouped(rows, lambda row: (row.kernel, row.stage, row.mode, describe(row.params))):
        first = group[0]
        title = words(
            f"{words(first.kernel, first.stage, first.mode)} on {first.device}",
            first.tag and f"({first.tag})",
        )
        notes = [f"{row.provider}: {remarks}" for row in group if (remarks := _remarks(row))]
        notes += _against_floors(group)
        notes += [f"Only partly checked: {part}." for part in {row.checked_part for row in group} if part]
        commands = [row.extra["repeat"] for row in group if "repeat" in row.extra]
        table = [_bench_cells(row) for row in group]
        sections.append(Section(title, _BENCH_COLUMNS, table, 1, describe(first.params), notes, commands))
    return sections


def _against_floors(rows: Sequence[Row]) -> list[str]:
    return [
        f"{row.provider} runs at {floor.median_us / row.median_us:.2f}× the speed of {floor.provider}."
        for row in rows
        for floor in rows
        if (row.role, floor.role) == ("kernel", "floor") and row.median_us and floor.median_us
    ]


def _bench_cells(row: Row) -> Sequence[str]:
    if row.status != "ok":
        return (row.provider, row.status, *[""] * (len(_BENCH_COLUMNS) - 2))
    times = map(number, (row.median_us, row.p20_us, row.p80_us, row.host_us))
    rates = map(number, (row.gb_per_s, row.tflop_per_s))
    speedup = "floor" if row.role == "floor" else number(row.speedup) + ("×" if row.speedup else "")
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
        f"the best of its paths ({tried})" if row.extra.get("path") else None,
        _figures(row.extra.get("figures", {})),
        *(_FLAGS[flag] for flag in row.flags),
    ]
    return "; ".join(filter(None, remarks))
