"""Finding the table in a CSV file of results."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from kcli.core.csv_table import Line, read_table
from kcli.core.errors import InputError


def find_header(text: str, column: str) -> re.Match[str] | None:
    return re.search(rf"(?im)^.*\b{column}\b.*$", text)


def read_lines(
    text: str, columns: Sequence[str], parse: Callable[[Mapping[str, str], str], Line]
) -> Iterator[Line]:
    if not (header := find_header(text, columns[0])):
        raise InputError(
            f"it is not Liger's CSV or kcli's: no line has the columns {', '.join(columns[:3])}, …"
        )
    return read_table(text, header, columns, parse)
