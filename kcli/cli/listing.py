"""`kcli list`."""

import contextlib
import sys

from kcli.cli import options
from kcli.cli.output import emit


def list_kernels(
    output_format: options.Format = "table",
    device_name: options.Device = "auto",
    debug: options.Debug = False,
) -> None:
    """Show the installed kernels and their providers."""
    from kcli.core import machine, registry
    from kcli.report.listing import list_providers, listing_section

    device = machine.select_device(device_name)
    with contextlib.redirect_stdout(sys.stderr):
        plugins, broken = registry.load_all()

    entries = list_providers(plugins, broken, device)
    summaries = {plugin.name: plugin.spec.summary for plugin in plugins}
    section = listing_section(f"Kernels on {device}", summaries, entries)
    emit(output_format, [entry._asdict() for entry in entries], [section])
