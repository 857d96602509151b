"""The report's Markdown page, and its pictures."""

import functools
import json
from pathlib import Path
from urllib.parse import quote

import polars as pl

from kcli.cli.output import as_text, markdown, notice, write_file
from kcli.cli.timings import timing_sections
from kcli.plot.files import Wanted, plot_kernel
from kcli.plot.layout import one_source
from kcli.plot.metrics import METRICS
from kcli.results.schema import to_rows
from kcli.results.selection import distinct, newest, with_labels


def write_page(rows: pl.DataFrame, path: Path) -> None:
    """Of the newest device and tag, and of each kernel's newest code."""
    rows = newest(with_labels(one_source(rows, rows, False, notice)))
    rows = rows.filter(pl.col("code").eq_missing(pl.col("code").last().over("kernel")))
    kernels = [_kernel_page(rows.filter(kernel=name), path) for name in sorted(distinct(rows, "kernel"))]
    write_file(path, "".join([_heading(rows), *kernels]).rstrip().encode() + b"\n")


def _heading(rows: pl.DataFrame) -> str:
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


def _kernel_page(rows: pl.DataFrame, page: Path) -> str:
    # The page has its own folder, so that a later `plot` does not change its pictures.
    pictures = plot_kernel(rows, Wanted(list(METRICS)), page.with_suffix(""), functools.cache(notice))
    images = "".join(
        f"![{markdown(picture.title)}]({quote(picture.path.relative_to(page.parent).as_posix())})\n\n"
        for picture in pictures
    )
    tables = as_text("markdown", [], timing_sections(to_rows(rows.with_columns(params="case")), narrow=False))
    return f"## {markdown(rows['kernel'][0])}\n\n{tables}{images}"
