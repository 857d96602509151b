"""Checks and audits as tables."""

import collections
from collections.abc import Sequence

from kcli.core.spelling import printable
from kcli.core.statuses import is_failure
from kcli.correctness.audit import Finding
from kcli.correctness.verify import Check
from kcli.report.cells import figures_text, grouped, percent, tally, words
from kcli.report.table import Section


def check_sections(checks: Sequence[Check]) -> list[Section]:
    sections = []
    for group in grouped(checks, lambda check: (check.kernel, check.stage, check.provider)):
        first = group[0]
        counts = tally(check.status for check in group)
        title = f"{words(first.kernel, first.stage)}, provider {first.provider}: {counts}"
        section = Section(title, ("status", "margin", "case"), [], text_columns=3)
        left = [c for c in group if c.status != "ok" and not is_failure(c.status, "kernel")]
        for check in (check for check in group if check not in left):
            remark = words(
                check.checked_part and f"in float64: {check.checked_part}", figures_text(check.figures)
            )
            section.rows.append(
                (check.status, percent(check.margin), words(check.case, remark and f"({remark})"))
            )
            if is_failure(check.status, "kernel"):
                section.notes.append(f"{check.status} at {check.case}: {check.reason}")
                section.commands.append(check.repeat)
                section.commands += [f"# its tensors are in {printable(check.saved)}"] if check.saved else []
        reasons = collections.Counter(check.reason for check in left)
        section.notes += [f"{count} not run ({reason})" for reason, count in reasons.items()]
        section.notes += dict.fromkeys(c.reason for c in group if c.status == "ok" and c.reason)
        sections.append(section)
    if any(check.margin is not None for check in checks):
        sections[-1].notes.append("The margin is the share of the allowed error that was not used.")
    return sections


def audit_sections(findings: Sequence[Finding]) -> list[Section]:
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
