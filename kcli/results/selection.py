"""Picking stored rows. A filter that matches nothing is an error that says what is there."""

import difflib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import polars as pl

from kcli.core.errors import InputError, plain_spelling
from kcli.core.spelling import format_value, some_of, spells, split_list, strict_json
from kcli.results.store import read_file, read_results

CASE = ("kernel", "stage", "case", "model")
SOURCE = ("device", "timing_method")
"""Times compare only between rows that agree in these."""
NO_TAG = "none"

_LABELS = pl.Struct(
    {
        "code": pl.String,
        "card": pl.String,
        "model": pl.String,
        "model_fields": pl.List(pl.String),
        "sweep_mode": pl.String,
        "axis": pl.String,
        "axis_fields": pl.List(pl.String),
        "axis_label": pl.String,
        "ceilings": pl.Struct({"bytes_per_second": pl.Float64}),
    }
)


def read_some(folder: Path) -> pl.DataFrame:
    rows = read_results(folder)
    if rows.is_empty():
        raise InputError(f"there are no results in {str(folder)!r}")
    return rows


def _strict_extra(rows: pl.DataFrame) -> pl.Expr:
    loose = rows["extra"].filter(rows["extra"].str.contains_any(["NaN", "Infinity"]))
    return pl.col("extra").replace({text: strict_json(text) for text in loose})


def default_cases(rows: pl.DataFrame) -> dict[str, dict[str, Any]]:
    """By kernel. Each field has the default that it had at its birth."""
    defaults: dict[str, dict[str, Any]] = {}
    firsts = rows.unique(["kernel", "run_id"], keep="first", maintain_order=True)
    stored = firsts.select("kernel", _strict_extra(firsts).str.json_path_match("$.defaults")).drop_nulls()
    for kernel, text in stored.unique(maintain_order=True).rows():
        defaults[kernel] = json.loads(text) | defaults.get(kernel, {})
    return defaults


def with_labels(rows: pl.DataFrame) -> pl.DataFrame:
    """Adds the labels in `extra` as columns, and `case`: `params`, with any missing field at its default."""
    defaults, extra = default_cases(rows), _strict_extra(rows)
    lacks_a_field = pl.lit(False)
    for kernel, fields in defaults.items():
        has_each = (pl.col("params").str.contains(f"{json.dumps(name)}:", literal=True) for name in fields)
        lacks_a_field |= (pl.col("kernel") == kernel) & ~pl.all_horizontal(pl.lit(True), *has_each)
    older = rows.select("kernel", "params").unique().filter(lacks_a_field)
    whole = [json.dumps(defaults[kernel] | json.loads(text), sort_keys=True) for kernel, text in older.rows()]
    older = older.with_columns(case=pl.Series(whole, dtype=pl.String))
    rows = rows.join(older, on=["kernel", "params"], how="left", maintain_order="left")
    labels = extra.str.json_decode(_LABELS)
    return rows.with_columns(case=pl.coalesce("case", "params"), labels=labels).unnest("labels")


def newest(rows: pl.DataFrame, apart: Sequence[str] = ("tag",)) -> pl.DataFrame:
    """Of labelled rows, oldest first: the last for each case, mode, provider and source."""
    return rows.filter(pl.struct(*CASE, *SOURCE, "mode", "provider", *apart).is_last_distinct())


def distinct(rows: pl.DataFrame, column: str) -> list[str]:
    """Newest first."""
    return rows[column].reverse().drop_nulls().unique(maintain_order=True).to_list()


def _as_typed(rows: pl.DataFrame, column: str) -> pl.Series:
    """Rows without a tag go by `none`, unless that is a tag of others."""
    values = rows[column]
    return values.fill_null(NO_TAG) if column == "tag" and NO_TAG not in values else values


def narrow(rows: pl.DataFrame, column: str, typed: Sequence[str] | None) -> pl.DataFrame:
    """The rows with one of the typed values. A device may be named in part, and a run by its beginning."""
    if not typed:
        return rows
    values = _as_typed(rows, column)
    there = distinct(values.to_frame(), column)
    pieces = [piece for text in typed for piece in ([text] if text in there else split_list(text))]
    chosen = []
    for piece in pieces:
        if not (found := _matches(column, piece, there)):
            raise _nothing_stored(column.removesuffix("_id"), piece, there)
        chosen += found
    return rows.filter(values.is_in(chosen))


def narrow_all(rows: pl.DataFrame, **typed: Sequence[str] | None) -> pl.DataFrame:
    for column, values in typed.items():
        rows = narrow(rows, column, values)
    return rows


def _matches(column: str, text: str, there: Sequence[str]) -> list[str]:
    plain = plain_spelling(text)
    found = [name for name in there if name == text] or [n for n in there if plain_spelling(n) == plain]
    if found or not text.strip():
        return found
    if column == "device":
        return [name for name in there if plain in plain_spelling(name)]
    if column in ("kernel", "provider"):  # one from a file, by its path or its stem
        return [
            name
            for name in there
            if name.endswith(".py") and f"/{text.removesuffix('.py')}.py".endswith(f"/{name}")
        ]
    if column == "run_id":
        found = list(there[:1]) if text == "latest" else [name for name in there if name.startswith(text)]
        if len(found) > 1:
            raise InputError(f"several runs begin with {text!r}: {some_of(found)}")
    return found


def _nothing_stored(kind: str, text: str, there: Sequence[str]) -> InputError:
    nearest = difflib.get_close_matches(text, there[:1000], n=1)
    hint = f"did you mean {nearest[0]!r}? " if nearest else ""
    return InputError(f"no results with the {kind} {text!r}: {hint}(stored: {some_of(list(there), 40)})")


def narrow_cases(rows: pl.DataFrame, typed: Mapping[str, str]) -> pl.DataFrame:
    """The labelled rows whose fields have one of the values typed for them."""
    cases = {text: json.loads(text) for text in distinct(rows, "case")} if typed else {}
    for option, text in typed.items():
        fields = list(dict.fromkeys(name for case in cases.values() for name in case))
        if not (names := _matches("field", option, fields)):
            raise _nothing_stored("field", option, fields)
        name, chosen = names[0], set()
        values = {format_value(case[name]): case[name] for case in cases.values() if name in case}
        for piece in [text] if text in values else split_list(text):
            if not (found := {shown for shown, value in values.items() if spells(piece, value)}):
                raise _nothing_stored(name, piece, sorted(values, key=lambda shown: (len(shown), shown)))
            chosen |= found
        cases = {
            key: case for key, case in cases.items() if name in case and format_value(case[name]) in chosen
        }
    return rows.filter(pl.col("case").is_in(list(cases))) if typed else rows


def find_runs(folder: Path, names: Sequence[str]) -> list[pl.DataFrame]:
    """The rows that each name stands for: a tag in the store, a run in it, or else a file or folder."""
    stored = read_results(folder) if folder.expanduser().is_dir() else None
    tags = [] if stored is None else distinct(_as_typed(stored, "tag").to_frame(), "tag")
    runs = [] if stored is None else distinct(stored, "run_id")
    found = []
    for name in names:
        path = Path(name).expanduser()
        if stored is not None and len(tag := _matches("tag", name, tags)) == 1:
            found.append(narrow(stored, "tag", tag))
        elif stored is not None and (run := _matches("run_id", name, runs)):
            found.append(stored.filter(run_id=run[0]))
        elif name and path.exists():
            found.append(read_some(path) if path.is_dir() else read_file(path))
        elif stored is None:
            raise InputError(
                f"{name!r} is no file, and there is no results folder {str(folder)!r} to hold it"
            )
        else:
            raise _nothing_stored("tag or run", name, [*tags[:30], *runs[:10]])
    return found
