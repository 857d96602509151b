"""The report's Markdown page, and its pictures."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

import polars as pl

from kcli.core.files import write_file
from kcli.core.spelling import describe
from kcli.report.cells import words
from kcli.report.plot.files import Wanted, plot_kernel
from kcli.report.plot.layout import Notice, one_source
from kcli.report.standings import standing_sections
from kcli.report.table import as_text, markdown
from kcli.report.timings import repeatable_sections
from kcli.results.schema import Row, to_rows
from kcli.results.selection import distinct, newest, with_labels

_ORIGIN = (
    "Written by `kcli report` from stored results. Each provider was checked on a case before it was timed."
)


def write_page(rows: pl.DataFrame, path: Path, metrics: Sequence[str], notice: Notice) -> None:
    """Of the newest device and tag, and each kernel's newest code, with pictures of these metrics."""
    rows = newest(with_labels(one_source(rows, rows, False, notice)))
    rows = rows.filter(pl.col("code").eq_missing(pl.col("code").last().over("kernel")))
    parts = [_heading(rows)]
    if standings := standing_sections(_whole_rows(rows)):
        parts += ["## Summary\n\n", as_text("markdown", [], standings)]
    parts += [
        _kernel_page(rows.filter(kernel=name), path, metrics, notice)
        for name in sorted(distinct(rows, "kernel"))
    ]
    write_file(path, "".join(parts).rstrip().encode() + b"\n")


def _whole_rows(rows: pl.DataFrame) -> list[Row]:
    """With the fields that a case has gained since."""
    return to_rows(rows.with_columns(params="case"))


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
        "GPU UUID": ", ".join(f"{card}…" for card in distinct(rows, "card")),
        "Driver": ", ".join(distinct(rows, "driver")),
        "Versions": ", ".join(versions),
        "Commit": ", ".join(distinct(rows, "git_commit")),
        "Bandwidth ceiling": _bandwidth_ceiling(rows),
    }
    lines = "".join(f"- {name}: {markdown(fact)}\n" for name, fact in facts.items() if fact)
    return f"# Benchmarks on {markdown(last['device'])}\n\n{lines}\n{_ORIGIN}\n\n"


def _bandwidth_ceiling(rows: pl.DataFrame) -> str | None:
    bandwidth = rows.select(pl.col("ceilings").struct.field("bytes_per_second").median()).item()
    return bandwidth and f"{bandwidth / 1e9:,.0f} GB/s"


def _kernel_page(rows: pl.DataFrame, page: Path, metrics: Sequence[str], notice: Notice) -> str:
    # The page has its own folder, so that a later `plot` does not change its pictures.
    pictures = (
        plot_kernel(rows, Wanted(metrics), page.with_suffix(""), functools.cache(notice)) if metrics else ()
    )
    images = "".join(
        f"![{markdown(picture.title)}]({quote(picture.path.relative_to(page.parent).as_posix())})\n\n"
        for picture in pictures
    )
    whole = _whole_rows(rows)
    last = whole[-1]
    defaults = describe(last.extra.get("defaults", {}))
    facts = [
        defaults and f"Defaults: {defaults}.",
        last.extra.get("code") and f"Source hash: {last.extra['code']}.",
    ]
    blocks = [f"## {markdown(last.kernel)}", markdown(words(*facts))]
    tables = as_text("markdown", [], repeatable_sections(whole))
    return "".join(f"{block}\n\n" for block in blocks if block) + tables + images
