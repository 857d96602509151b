"""`kcli report`."""

import functools
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import quote

import typer

from kcli.cli import options
from kcli.cli.output import as_text, markdown, notice, write_file
from kcli.errors import InputError

if TYPE_CHECKING:
    import polars as pl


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
) -> None:
    """Write one Markdown page with every kernel's tables and pictures."""
    import polars as pl

    from kcli.plot.layout import one_source
    from kcli.results import selection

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
    rows = selection.with_labels(one_source(rows, rows, False, notice))
    current = pl.col("code").eq_missing(pl.col("code").last().over("kernel"))
    rows = selection.newest(rows).filter(current)

    pages = [_heading(rows)]
    pages += [
        _kernel_page(own, path)
        for _, own in rows.sort("kernel", maintain_order=True).group_by("kernel", maintain_order=True)
    ]
    write_file(path, "".join(pages).rstrip().encode() + b"\n")
    print(path)


def _heading(rows: "pl.DataFrame") -> str:
    from kcli.results.selection import distinct

    last = rows.row(-1, named=True)
    versions = sorted(
        {
            f"{name} {version}"
            for text in distinct(rows, "versions")
            for name, version in json.loads(text).items()
        }
    )
    facts = {
        "Measured": f"{rows['timestamp'][0]:%Y-%m-%d %H:%M} to {last['timestamp']:%Y-%m-%d %H:%M} UTC",
        "Tag": last["tag"],
        "Timing method": last["timing_method"],
        "Driver": ", ".join(distinct(rows, "driver")),
        "Versions": ", ".join(versions),
        "Commit": ", ".join(distinct(rows, "git_commit")),
    }
    lines = "".join(f"- {name}: {markdown(fact)}\n" for name, fact in facts.items() if fact)
    return f"# Benchmarks on {markdown(last['device'])}\n\n{lines}\n"


def _kernel_page(rows: "pl.DataFrame", page: Path) -> str:
    from kcli.cli.timings import timing_sections
    from kcli.plot.files import Wanted, plot_kernel
    from kcli.plot.metrics import METRICS
    from kcli.results.schema import to_rows

    # The page has its own folder, so that a later `plot` does not change its pictures.
    pictures = plot_kernel(rows, Wanted(list(METRICS)), page.with_suffix(""), functools.cache(notice))
    images = "".join(
        f"![{markdown(picture.title)}]({quote(picture.path.relative_to(page.parent).as_posix())})\n\n"
        for picture in pictures
    )
    tables = as_text("markdown", [], timing_sections(to_rows(rows.with_columns(params="case")), narrow=False))
    return f"## {markdown(rows['kernel'][0])}\n\n{tables}{images}"
