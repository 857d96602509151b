"""The installed kernels and their providers, as a table."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kcli.report.cells import grouped
from kcli.report.table import Section

_MARKED = {"available": "{}", "interpreter": "{}*", "unavailable": "({})", "broken": "({})"}


class Entry(NamedTuple):
    kernel: str
    provider: str
    status: str
    note: str


def listing_section(title: str, summaries: Mapping[str, str], entries: Sequence[Entry]) -> Section:
    section = Section(title, ("kernel", "what it is", "providers"), [], text_columns=3)
    for own in grouped(entries, lambda entry: entry.kernel):
        providers = ", ".join(_MARKED[e.status].format(e.provider) for e in own if e.provider)
        section.rows.append((own[0].kernel, summaries.get(own[0].kernel, "broken"), providers))
    if notes := [entry.note for entry in entries if entry.status == "interpreter"]:
        section.notes.append(f"* {notes[0]}")
    for alike in grouped((e for e in entries if e.status == "unavailable"), lambda entry: entry.note):
        section.notes.append(f"({', '.join(dict.fromkeys(e.provider for e in alike))}): {alike[0].note}")
    section.notes += [entry.note for entry in entries if entry.status == "broken"]
    return section
