"""The working tree against a git revision, as tables."""

from collections.abc import Mapping, Sequence
from typing import Any

from kcli.benchmark.against import Change
from kcli.core.spelling import describe
from kcli.report.cells import change, grouped, heading, interval, number, tally, words
from kcli.report.table import Section
from kcli.report.timings import split_fields

_COLUMNS = ("case", "verdict", "before\nµs", "after\nµs", "change", "interval")


def against_sections(
    changes: Sequence[Change], defaults: Mapping[str, Any], ref: str, percent: float
) -> list[Section]:
    sections = []
    for group in grouped(changes, lambda each: (each.stage, each.provider)):
        first = group[0]
        shared, differing = split_fields([each.params for each in group])
        revision = (
            ref if first.commit.startswith(ref) or ref.startswith(first.commit) else f"{ref} ({first.commit})"
        )
        title = (
            f"{words(first.kernel, first.stage)} against {revision}: {tally(each.verdict for each in group)}"
        )
        subtitle = words(f"{first.provider} on {first.device}:", heading(shared, defaults))
        section = Section(title, _COLUMNS, [], 2, subtitle)
        for each in group:
            label = words(describe({name: each.params[name] for name in differing}, brief=True), each.mode)
            times = number(each.before_us), number(each.after_us)
            section.rows.append(
                (label, each.verdict, *times, change(each.ratio), interval(each.ratio_low, each.ratio_high))
            )
            if each.reason:
                section.notes.append(f"{label}: {each.reason}")
        sections.append(section)
    sections[-1].notes.append(
        f"Same: within {percent:g}% throughout the 95% interval. Slower or faster: beyond it."
    )
    return sections
