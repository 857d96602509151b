"""A table in a CSV file, as programs write it and spreadsheets save it."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

from kcli.core.errors import InputError

Line = TypeVar("Line")


def read_table(
    text: str,
    header: re.Match[str],
    columns: Sequence[str] | None,
    parse: Callable[[Mapping[str, str], str], Line],
) -> Iterator[Line]:
    """`parse` gets a line's cells and the separator. Its ValueError is given the line's number.

    Every line needs the `columns`, or else all that the header has.
    """
    # The header shows where the table begins, and which separator the spreadsheet's locale has.
    separator = max(",;\t|", key=header[0].count)
    reader = csv.reader(io.StringIO(text[header.start() :], newline=""), delimiter=separator, strict=True)
    skipped = text.count("\n", 0, header.start())
    try:
        names = [name.strip().lower() for name in next(reader)]
        columns = list(filter(None, names)) if columns is None else columns
        if faulty := [name for name in columns if names.count(name) != 1]:
            raise ValueError(f"the header must have the column {faulty[0]} once")
        for cells in reader:
            bare = [cell.strip().lower() for cell in cells]
            if not any(bare) or bare == names:
                continue
            if any(bare[len(names) :]) or any(name in columns for name in names[len(cells) :]):
                raise ValueError(f"it has {len(cells)} cells, but the header has {len(names)}")
            yield parse(dict(zip(names, cells, strict=False)), separator)
    except (ValueError, csv.Error) as error:
        raise InputError(f"line {skipped + reader.line_num}: {error}") from error
