"""`kcli report`."""

from typing import Annotated

import typer

from kcli.cli import options
from kcli.cli.output import notice
from kcli.core.errors import InputError


def report(
    kernel: options.StoredKernels = None,
    tag: Annotated[str | None, typer.Option(metavar="TEXT", help="Else the newest.")] = None,
    device: options.StoredDevice = None,
    results: options.Results = "results",
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="FILE", help="Else report.md in the results folder."),
    ] = None,
    debug: options.Debug = False,
    metric: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME,...", help="To draw: speed, memory, bandwidth or speed-up. Else all."),
    ] = None,
    no_pictures: Annotated[bool, typer.Option("--no-pictures", help="Write only the tables.")] = False,
) -> None:
    """Write one Markdown page with every kernel's tables and pictures."""
    import polars as pl

    from kcli.report.page import write_page
    from kcli.report.plot.metrics import METRICS
    from kcli.results import selection

    if no_pictures and metric:
        raise InputError("--metric picks pictures, but --no-pictures leaves them all out")
    metrics = [] if no_pictures else options.choose_metrics(metric or ["all"])
    folder = options.path(results)
    path = folder / "report.md" if output is None else options.path(output, "--output")
    if path.suffix.lower() != ".md":
        raise InputError(f"--output is {output!r}, but must end in .md")
    rows = selection.read_some(folder)
    if tag == "":  # as make passes it, for the rows without one
        rows = rows.filter(pl.col("tag").is_null())
    rows = selection.narrow_all(rows, kernel=kernel, tag=[tag] if tag else None, device=device)
    if rows.is_empty():
        raise InputError("every stored row has a tag, so give one")
    write_page(rows, path, list(METRICS) if "all" in metrics else metrics, notice)
    print(path)
