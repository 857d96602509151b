"""A folder of immutable Parquet files, which any number of processes may write and read at once."""

import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from kcli.core.errors import InputError, one_line
from kcli.core.files import make_folder, replacing
from kcli.core.spelling import some_of
from kcli.results.schema import JSON_COLUMNS, SCHEMA, SCHEMA_VERSION, Row, new_run_id, to_frame

log = logging.getLogger(__name__)


class Unreadable(InputError):
    pass


class RunWriter:
    """Stores rows as they come, a file each time, and replaces those files with one at the end."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.run_id = folder.expanduser(), new_run_id()
        self.rows: list[Row] = []
        self._parts: list[Path] = []
        make_folder(self.folder, "results")

    def add(self, rows: Sequence[Row]) -> None:
        self.rows += rows
        self._parts.append(self._write(f"{self.run_id}.part{len(self._parts)}", rows))

    def finish(self) -> Path | None:
        """The run's one file, if it has any rows."""
        if not self.rows:
            return None
        path = self._write(self.run_id, self.rows)
        for part in self._parts:
            part.unlink(missing_ok=True)
        return path

    def _write(self, stem: str, rows: Sequence[Row]) -> Path:
        path = self.folder / f"{stem}.parquet"
        try:
            with replacing(path) as file:
                to_frame(rows).write_parquet(file)
            return path
        except (OSError, pl.exceptions.PolarsError) as error:
            cause = getattr(error, "strerror", None) or one_line(error)
            raise InputError(f"cannot write results to {str(self.folder)!r}: {cause}") from error


def read_results(folder: str | os.PathLike[str]) -> pl.DataFrame:
    """Every row under `folder`, once, oldest first. An unreadable file is logged by name and skipped."""
    root = Path(folder).expanduser()
    if not root.is_dir():
        raise InputError(f"there is no results folder {str(root)!r}")
    frames: dict[Path, pl.DataFrame | None] = {}
    # List again after reading: a run that finishes meanwhile moves its rows into a new file.
    while unread := sorted(set(root.rglob("*.parquet")) - set(frames)):
        frames |= {path: _read_or_skip(path) for path in unread}
    rows = pl.concat(
        [pl.DataFrame(schema=SCHEMA), *(frame for frame in frames.values() if frame is not None)]
    )
    return rows.unique("row_id", maintain_order=True).sort("timestamp", maintain_order=True)


def read_file(path: Path) -> pl.DataFrame:
    try:
        frame = pl.read_parquet(path.read_bytes())
        if (frame["schema_version"] > SCHEMA_VERSION).any():
            raise InputError(
                f"{path} was written by a newer kcli, in a schema beyond {SCHEMA_VERSION}: upgrade"
            )
        return without_broken_json(frame.select(SCHEMA.names()).cast(SCHEMA), path)
    except (OSError, pl.exceptions.PolarsError) as error:
        raise Unreadable(f"{path} is not a readable results file: {one_line(error)}") from error


def without_broken_json(rows: pl.DataFrame, path: Path) -> pl.DataFrame:
    """Each row that is dropped is logged, with the file that it came from."""
    for column in JSON_COLUMNS:
        texts = rows[column].drop_nulls().unique()
        # polars is quick, but refuses the NaN that Python writes.
        doubtful = texts.filter(texts.str.json_path_match("$").is_null() | ~texts.str.starts_with("{"))
        if broken := [text for text in doubtful if not _is_object(text)]:
            is_broken = pl.col(column).is_in(broken).fill_null(False)
            row_ids = some_of(rows.filter(is_broken)["row_id"].fill_null("without an id").to_list())
            log.warning(
                "skipped in %s, since their %s is not a JSON object: row(s) %s", path, column, row_ids
            )
            rows = rows.filter(~is_broken)
    return rows


def _is_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict | None)
    except ValueError:
        return False


def _read_or_skip(path: Path) -> pl.DataFrame | None:
    try:
        return read_file(path)
    except Unreadable as error:
        if not isinstance(error.__cause__, FileNotFoundError):
            log.warning("skipped a file: %s", error)
        return None
