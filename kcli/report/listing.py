"""The installed kernels and their providers, as a table."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from kcli.core import machine, registry
from kcli.core.providers import Failure
from kcli.core.registry import LoadedPlugin
from kcli.report.cells import grouped
from kcli.report.table import Section

_MARKED = {"available": "{}", "interpreter": "{}*", "unavailable": "({})", "broken": "({})"}


class Entry(NamedTuple):
    kernel: str
    provider: str
    status: str
    note: str


def list_providers(
    plugins: Sequence[LoadedPlugin], broken: dict[str, str], device: torch.device
) -> list[Entry]:
    """`broken` holds the errors of the plugins that did not load."""
    entries = []
    for plugin in plugins:
        for provider, *_ in grouped(plugin.providers(), lambda provider: provider.name):
            status, note = "available", provider.spec.note
            try:
                provider.require_available(device)
                if provider.spec.triton and machine.interpreting():
                    status, note = "interpreter", "checked here, but timed only on a GPU"
            except Failure as failure:
                status, note = "unavailable", failure.reason
            entries.append(Entry(plugin.name, provider.name, status, note))
        entries += [Entry(plugin.name, name, "broken", why) for name, why in plugin.left_out.items()]
    entries += [Entry(name, "", "broken", why) for name, why in (broken | registry.stray_providers()).items()]
    return entries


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
