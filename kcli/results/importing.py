"""Bringing a file's rows into a store."""

import dataclasses
import hashlib
from pathlib import Path
from typing import NamedTuple

from kcli.core.errors import InputError
from kcli.results import exports, liger
from kcli.results.schema import Row, new_run_id, to_rows
from kcli.results.store import RunWriter, read_file, read_results, without_broken_json
from kcli.results.tables import find_header

_PARQUET_MAGIC = b"PAR1"


class Imported(NamedTuple):
    added: int
    known: int
    run_ids: list[str]


def import_rows(path: Path, folder: Path, tag: str | None) -> Imported:
    """All of the new rows or, if any line is bad, none."""
    rows = {row.row_id: _tagged(row, tag) for row in _read(path)}.values()
    if not rows:
        raise InputError(f"{str(path)!r} holds no results")
    writer = RunWriter(folder)
    stored = set(read_results(folder)["row_id"])
    writer.rows += [row for row in rows if row.row_id not in stored]
    writer.finish()
    run_ids = list(dict.fromkeys(row.run_id for row in writer.rows))
    return Imported(len(writer.rows), len(rows) - len(writer.rows), run_ids)


def _read(path: Path) -> list[Row]:
    try:
        content = path.read_bytes()
        if content.startswith(_PARQUET_MAGIC):
            return to_rows(read_file(path))
        text = content.decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {str(path)!r}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{str(path)!r} is not UTF-8 text: save it as CSV UTF-8") from error
    try:
        if text.lstrip().startswith(("[", "{")):
            return to_rows(without_broken_json(exports.read_json(text), path))
        if find_header(text, "schema_version"):
            return to_rows(without_broken_json(exports.read_csv(text), path))
        return liger.read_csv(text, new_run_id())
    except InputError as error:
        raise InputError(f"{str(path)!r}: {error}") from error


def _tagged(row: Row, tag: str | None) -> Row:
    """Under another tag it is another row."""
    if tag in (None, row.tag):
        return row
    row_id = hashlib.sha256(f"{row.row_id} {tag}".encode()).hexdigest()[:32]
    return dataclasses.replace(row, row_id=row_id, tag=tag)
