"""`kcli list`."""

import contextlib
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kcli.cli import options
from kcli.cli.output import Section, emit
from kcli.report.cells import grouped

_MARKED = {"available": "{}", "interpreter": "{}*", "unavailable": "({})", "broken": "({})"}


class _Entry(NamedTuple):
    kernel: str
    provider: str
    status: str
    note: str


def list_kernels(
    output_format: options.Format = "table",
    device_name: options.Device = "auto",
    debug: options.Debug = False,
) -> None:
    """Show the installed kernels and their providers."""
    from kcli.core import machine, registry
    from kcli.core.providers import Failure

    device = machine.select_device(device_name)
    with contextlib.redirect_stdout(sys.stderr):
        kernels, broken = registry.load_all()

    entries = []
    for kernel in kernels:
        for contender, *_ in grouped(kernel.entrants(), lambda contender: contender.name):
            status, note = "available", contender.provider.note
            try:
                contender.require_available(device)
                if contender.provider.triton and machine.interpreting():
                    status, note = "interpreter", "checked here, but timed only on a GPU"
            except Failure as failure:
                status, note = "unavailable", failure.reason
            entries.append(_Entry(kernel.name, contender.name, status, note))
        entries += [_Entry(kernel.name, name, "broken", why) for name, why in kernel.left_out.items()]
    entries += [
        _Entry(name, "", "broken", why) for name, why in (broken | registry.stray_providers()).items()
    ]

    summaries = {kernel.name: kernel.plugin.summary for kernel in kernels}
    section = _section(f"Kernels on {device}", summaries, entries)
    emit(output_format, [entry._asdict() for entry in entries], [section])


def _section(title: str, summaries: Mapping[str, str], entries: Sequence[_Entry]) -> Section:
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
