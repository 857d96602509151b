"""Reading kcli's own CSV and JSON exports back."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

from kcli.core.errors import InputError
from kcli.core.spelling import parse_timestamp, unescape_cell
from kcli.results.schema import SCHEMA, SCHEMA_VERSION
from kcli.results.tables import read_lines

_FREE_TEXT = ("tag", "reason", "note")
_REQUIRED = (
    "schema_version",
    "row_id",
    "run_id",
    "timestamp",
    "kernel",
    "provider",
    "role",
    "mode",
    "status",
)


def read_csv(text: str) -> pl.DataFrame:
    return pl.DataFrame(list(read_lines(text, SCHEMA.names(), _from_cells)), schema=SCHEMA)


def read_json(text: str) -> pl.DataFrame:
    try:
        records = json.loads(text)
    except ValueError as error:
        raise InputError(f"it is not valid JSON: {error}") from error
    if not isinstance(records, list):
        raise InputError("it must hold a list of rows")
    rows = []
    for number, record in enumerate(records, start=1):
        try:
            if missing := [name for name in SCHEMA if not isinstance(record, dict) or name not in record]:
                raise ValueError(f"it has no {missing[0]}")
            rows.append(_parse({name: _as_cell(record[name]) for name in SCHEMA}))
        except ValueError as error:
            raise InputError(f"row {number}: {error}") from error
    return pl.DataFrame(rows, schema=SCHEMA)


def _as_cell(value: Any) -> str | None:
    return value if isinstance(value, str | None) else json.dumps(value)


def _from_cells(cells: Mapping[str, str], separator: str) -> dict[str, Any]:
    texts = {
        name: unescape_cell(cells[name] if name in _FREE_TEXT else cells[name].strip()) for name in SCHEMA
    }
    if separator != ",":  # where commas do not separate cells, they may be decimal points
        texts |= {name: texts[name].replace(",", ".") for name, dtype in SCHEMA.items() if dtype.is_float()}
    return _parse({name: text or None for name, text in texts.items()})


def _parse(cells: Mapping[str, str | None]) -> dict[str, Any]:
    if empty := [name for name in _REQUIRED if cells[name] is None]:
        raise ValueError(f"{empty[0]} is empty")
    row: dict[str, Any] = {name: None if text is None else _value(name, text) for name, text in cells.items()}
    if row["schema_version"] > SCHEMA_VERSION:
        raise ValueError(f"it was written by a newer kcli, in a schema beyond {SCHEMA_VERSION}: upgrade")
    return row


def _value(column: str, text: str) -> Any:
    dtype = SCHEMA[column]
    try:
        if dtype.is_numeric():
            return float(text) if dtype.is_float() else int(np.int64(text.removesuffix(".0")))
        if isinstance(dtype, pl.List):
            convert = float if dtype.inner == pl.Float64 else str
            return list(map(convert, list.copy(json.loads(text))))
        if dtype.is_temporal():
            return parse_timestamp(text)
    except (ValueError, TypeError, OverflowError):
        raise ValueError(f"{column} is {text[:40]!r}, which is not as it was exported") from None
    return text
