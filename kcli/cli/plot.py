"""`kcli plot`."""

import functools
import logging
from collections.abc import Sequence
from typing import Annotated

import typer

from kcli.cli import options
from kcli.cli.output import notice
from kcli.core.errors import InputError, match_name

FIELDS_AS_OPTIONS = {"allow_extra_args": True, "ignore_unknown_options": True}
_IMAGE_FORMATS = ("png", "svg")

logging.getLogger("matplotlib").setLevel(logging.ERROR)  # it announces the building of its font cache


def plot(
    words: Annotated[
        list[str] | None, typer.Argument(metavar="KERNEL [--FIELD VALUE]...", hidden=True)
    ] = None,
    metric: Annotated[
        list[str] | None,
        typer.Option(
            "--metric",
            "--metric-name",
            metavar="NAME,...",
            help="speed (the default), memory, bandwidth, speed-up, or all.",
        ),
    ] = None,
    mode: Annotated[
        list[str] | None,
        typer.Option("--mode", "--kernel-operation-mode", metavar="NAME,...", help="Only these modes."),
    ] = None,
    sweep_mode: options.SweepMode = None,
    x: Annotated[
        str | None, typer.Option("--x", metavar="FIELD", help="The axis; else those that were swept.")
    ] = None,
    provider: options.Providers = None,
    model: Annotated[list[str] | None, typer.Option(metavar="NAME,...", help="Only these models.")] = None,
    device: options.StoredDevice = None,
    tag: Annotated[
        list[str] | None, typer.Option(metavar="TEXT,...", help="These tags, side by side; else the newest.")
    ] = None,
    run: options.StoredRuns = None,
    results: options.Results = "results",
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="DIR", help="Else plots/ in the results folder.")
    ] = None,
    file_format: Annotated[str, typer.Option("--format", metavar="png|svg", help="Of the files.")] = "png",
    debug: options.Debug = False,
) -> None:
    """Draw a kernel's stored results, and print the files' paths.

    Any field of the stored cases is a filter, such as --dtype bf16. The kernel need not be installed.
    """
    from kcli.report.plot.files import Wanted, plot_kernel
    from kcli.report.plot.metrics import METRICS
    from kcli.results import selection

    kernel, fields = _kernel_and_fields(words or [])
    metrics = options.choose_metrics(metric or ["speed"])
    wanted = Wanted(
        metrics=list(METRICS) if "all" in metrics else metrics,
        x=x,
        sweep_mode=sweep_mode,
        every_mode=bool(mode),
        keep_tags=bool(tag or run),
        file_format=match_name("format", file_format.lstrip("."), _IMAGE_FORMATS),
    )
    folder = options.path(results) / "plots" if output is None else options.path(output, "--output")
    if folder.suffix.lstrip(".").lower() in _IMAGE_FORMATS:
        raise InputError(f"--output is {output!r}, but must be a folder: there is a file for each mode")

    rows = selection.read_some(options.path(results))
    if kernel is None:
        raise InputError(f"name a kernel (stored: {', '.join(selection.distinct(rows, 'kernel'))})")
    rows = selection.narrow(rows, "kernel", [kernel])
    if len(selection.distinct(rows, "kernel")) > 1:
        raise InputError(f"name one kernel, not {kernel!r}")
    rows = selection.narrow_all(
        selection.with_labels(rows),
        run_id=run,
        tag=tag,
        device=device,
        model=model,
        mode=mode,
        provider=provider,
    )
    drawn = set()
    for picture in plot_kernel(selection.narrow_cases(rows, fields), wanted, folder, functools.cache(notice)):
        print(picture.path)
        drawn.add(picture.metric)
    if absent := [name for name in wanted.metrics if name not in drawn and not (drawn and "all" in metrics)]:
        raise InputError(f"these rows have no {absent[0]} to draw: {_NEEDS[absent[0]]}")


_NEEDS = {
    "speed": "no provider was timed; `kcli results show` says why",
    "memory": "it is measured on a GPU only",
    "bandwidth": "it needs a time, and a plugin with bytes_moved",
    "speed-up": "it needs two providers with a time",
}


def _kernel_and_fields(words: Sequence[str]) -> tuple[str | None, dict[str, str]]:
    """From what Typer did not know, since the fields are whatever the store holds."""
    kernels, fields, waiting = [], {}, list(words)
    while waiting:
        word = waiting.pop(0)
        if not word.startswith("--"):
            kernels.append(word)
            continue
        name, equals, value = word[2:].partition("=")
        if equals or (waiting and not waiting[0].startswith("--")):
            fields[name] = value if equals else waiting.pop(0)
        else:
            fields[name.removeprefix("no-")] = str(not name.startswith("no-"))
    if len(kernels) > 1:
        raise InputError(f"name one kernel, not {' '.join(kernels)}; a list of values takes commas")
    return next(iter(kernels), None), fields
