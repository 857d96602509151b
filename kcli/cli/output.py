"""Printing results, notices and progress. Data goes to stdout, and all else to stderr."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from kcli.report.table import Record, Section, as_text, print_table


def notice(message: str) -> None:
    print(message, file=sys.stderr)


def emit(output_format: str, records: Sequence[Record], sections: Sequence[Section]) -> None:
    """JSON and CSV hold the records, whole. Tables and Markdown show the sections."""
    if output_format == "table":
        for section in sections:
            print_table(section)
    else:
        print(as_text(output_format, records, sections), end="")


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
