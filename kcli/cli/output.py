"""The four output formats, notices, and progress. Data goes to stdout and all else to stderr."""

import contextlib
import csv
import json
import re
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

FORMATS = ("table", "markdown", "json", "csv")
WIDTH = 80

Record = Mapping[str, Any]


@dataclass
class Section:
    """One table, for people."""

    title: str
    columns: Sequence[str]
    rows: list[Sequence[str]]
    text_columns: int = 1
    """The first so many are aligned left, and the rest, numbers, right."""
    subtitle: str = ""
    notes: list[str] = field(default_factory=list)
    commands: list[str] = field(default_factory=list)
    """Never wrapped, so that they can be pasted."""


def notice(message: str) -> None:
    print(message, file=sys.stderr)


def emit(output_format: str, records: Sequence[Record], sections: Sequence[Section]) -> None:
    """JSON and CSV hold the records, whole. Tables and Markdown show the sections."""
    if output_format == "json":
        print(json.dumps(records, indent=2, default=datetime.isoformat))
    elif output_format == "csv":
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerows([list(records[0])] if records else [])
        writer.writerows([_csv_cell(value) for value in record.values()] for record in records)
    else:
        for section in sections:
            (_print_markdown if output_format == "markdown" else _print_table)(section)


def _csv_cell(value: Any) -> Any:
    if isinstance(value, dict | list):
        return json.dumps(value)
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return "'" + value  # or a spreadsheet runs it as a formula
    return value


def _printable(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


def _print_table(section: Section) -> None:
    console = Console(width=WIDTH, highlight=False)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=0)
    for position, column in enumerate(section.columns):
        table.add_column(
            Text(column), justify="left" if position < section.text_columns else "right", overflow="fold"
        )
    for row in section.rows:
        table.add_row(*(Text(_printable(cell)) for cell in row))
    console.print(Text(_printable(section.title), style="bold"))
    if section.subtitle:
        console.print(Text(_printable(section.subtitle)))
    console.print(table)
    for note in section.notes:
        print(textwrap.fill(_printable(note), WIDTH, subsequent_indent="  ", break_on_hyphens=False))
    print(*section.commands, "", sep="\n")


def _markdown(text: str) -> str:
    # An underscore inside a word is not emphasis.
    return re.sub(r"([\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", _printable(text))


def _print_markdown(section: Section) -> None:
    rules = [":--" if position < section.text_columns else "--:" for position in range(len(section.columns))]
    header = [column.replace("\n/", "/").replace("-\n", "-") for column in section.columns]
    table = ["| " + " | ".join(map(_markdown, row)) + " |" for row in (header, rules, *section.rows)]
    blocks = [
        f"### {_markdown(section.title)}",
        _markdown(section.subtitle),
        "\n".join(table),
        "\n".join(f"- {_markdown(note)}" for note in section.notes),
        "\n".join(["```", *section.commands, "```"]) if section.commands else "",
    ]
    print("\n\n".join(filter(None, blocks)), end="\n\n")


@contextlib.contextmanager
def progress(total: int) -> Iterator[Callable[[int, str], None]]:
    """Yields `show(done, activity)`. Meanwhile, whatever a plugin prints goes to stderr."""
    columns = (
        BarColumn(16),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    console = Console(stderr=True)
    # No refresh thread: it would compete with the calls whose host time is measured.
    bar = Progress(
        *columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    )
    with contextlib.redirect_stdout(sys.stderr), bar:
        task = bar.add_task("", total=total)
        yield lambda done, activity: bar.update(task, completed=done, description=activity[:48], refresh=True)
