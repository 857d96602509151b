"""A table, and its forms: text for a terminal, Markdown, JSON and CSV."""

import csv
import io
import json
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kcli.core.spelling import escape_cell, printable, strict_json

FORMATS = ("table", "markdown", "json", "csv")
WIDTH = 80
_MOST_ROWS = 1000  # that anyone reads
_NARROWEST = 12  # that a column of prose gets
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


def as_text(output_format: str, records: Sequence[Record], sections: Sequence[Section]) -> str:
    if output_format == "json":
        indent = 2 if len(records) <= _MOST_ROWS else None  # which is several times slower
        return strict_json(json.dumps(records, indent=indent, default=datetime.isoformat), indent) + "\n"
    if output_format == "markdown":
        return "".join(map(_markdown_table, sections))
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerows([list(records[0])] if records else [])
    writer.writerows([_csv_cell(value) for value in record.values()] for record in records)
    return text.getvalue()


def _csv_cell(value: Any) -> Any:
    if isinstance(value, dict | list):
        return json.dumps(value)
    if isinstance(value, datetime):
        return value.isoformat()
    return escape_cell(value) if isinstance(value, str) else value


def _widths(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> list[int]:
    return [
        1 + max(map(len, [*heading.split("\n"), *(row[position] for row in rows)]))
        for position, heading in enumerate(headings)
    ]


def print_table(section: Section) -> None:
    console = Console(width=WIDTH, highlight=False)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=0)
    rows = [[printable(cell) for cell in row] for row in section.rows[:_MOST_ROWS]]
    headings = ["\n".join(map(printable, column.split("\n"))) for column in section.columns]
    if sum(_widths(headings, rows)) > WIDTH:
        headings = [re.sub(r"(?<=\w[-._])(?=\w)", "\n", heading) for heading in headings]
    widths = _widths(headings, rows)
    # A number or an id that folds cannot be read or pasted, so prose gives way first.
    is_whole = [not any(" " in row[position] for row in rows) for position in range(len(headings))]
    fits = sum(w if whole else min(w, _NARROWEST) for w, whole in zip(widths, is_whole, strict=True)) <= WIDTH
    for position, heading in enumerate(headings):
        table.add_column(
            Text(heading),
            justify="left" if position < section.text_columns else "right",
            overflow="fold",
            no_wrap=fits and is_whole[position],
        )
    for row in rows:
        table.add_row(*map(Text, row))
    console.print(Text(printable(section.title), style="bold"))
    if section.subtitle:
        console.print(Text(printable(section.subtitle)))
    if rows:
        console.print(table)
    if hidden := len(section.rows) - len(rows):
        print(f"And {hidden:,} more lines, which the other formats show.")
    for note in section.notes:
        print(textwrap.fill(printable(note), WIDTH, subsequent_indent="  ", break_on_hyphens=False))
    print(*section.commands, "", sep="\n")


def markdown(text: str) -> str:
    # An underscore inside a word is not emphasis.
    return re.sub(r"([\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", printable(text))


def _markdown_table(section: Section) -> str:
    rules = [":--" if position < section.text_columns else "--:" for position in range(len(section.columns))]
    header = [column.replace("\n/", "/").replace("-\n", "-") for column in section.columns]
    table = ["| " + " | ".join(map(markdown, row)) + " |" for row in (header, rules, *section.rows)]
    blocks = [
        f"### {markdown(section.title)}",
        markdown(section.subtitle),
        "\n".join(table) if section.rows else "",
        "\n".join(f"- {markdown(note)}" for note in section.notes),
        "\n".join(["```", *section.commands, "```"]) if section.commands else "",
    ]
    return "\n\n".join(filter(None, blocks)) + "\n\n"
