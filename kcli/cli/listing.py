"""`kcli list`."""

import contextlib
import sys

from kcli.cli import options
from kcli.cli.output import Section, emit


def list_kernels(
    output_format: options.Format = "table",
    device_name: options.Device = "auto",
    debug: options.Debug = False,
) -> None:
    """Show the installed kernels and their providers."""
    from kcli import machine, registry
    from kcli.contenders import Failure

    device = machine.select_device(device_name)
    with contextlib.redirect_stdout(sys.stderr):
        kernels, broken = registry.load_all()

    found: dict[tuple[str, str], tuple[str, str]] = {}
    for kernel in kernels:
        for contender in kernel.entrants():
            status, note = "available", contender.provider.note
            try:
                contender.require_available(device)
                if contender.provider.triton and machine.interpreting():
                    status, note = "interpreter", "checked here, but timed only on a GPU"
            except Failure as failure:
                status, note = "unavailable", failure.reason
            found.setdefault((kernel.name, contender.name), (status, note))
        found |= {(kernel.name, f"+{name}"): ("broken", why) for name, why in kernel.left_out.items()}
    found |= {(name, ""): ("broken", why) for name, why in (broken | registry.stray_providers()).items()}

    columns = ("kernel", "provider", "status", "note")
    rows = [(*names, *state) for names, state in found.items()]
    summaries = [f"{kernel.name}: {kernel.plugin.summary}" for kernel in kernels if kernel.plugin.summary]
    section = Section(f"Kernels on {device}", columns, list(rows), text_columns=4, notes=summaries)
    emit(output_format, [dict(zip(columns, row, strict=True)) for row in rows], [section])
