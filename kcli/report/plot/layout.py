"""Arranging one kernel's rows: the axis that was swept, and a panel for each setting of the other fields."""

import collections
import json
import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from kcli.core.errors import InputError, match_name
from kcli.core.spelling import brief_value, describe, printable, some_of, sort_key
from kcli.core.statuses import SWEEP_MODES
from kcli.results.selection import NO_TAG, SOURCE, default_cases, distinct, newest

MAX_PANELS = 4
MAX_BARS = 24
MAX_NAMED_CASES = 4
_CASE_NAME_WIDTH = 15
MODEL = "model"

Notice = Callable[[str], None]


@dataclass(frozen=True)
class Axis:
    name: str
    fields: Sequence[str]
    """Their product is the value; total tokens has two."""
    label: str
    suffix: str
    """Ends the file's name."""
    names_cases: bool = False
    """The value is not a product, but the fields spelled out, on several lines."""


@dataclass(frozen=True)
class Panel:
    title: str
    rows: pl.DataFrame
    """With a column `position`: an index into the layout's `values`."""


@dataclass(frozen=True)
class Layout:
    axis: Axis
    values: Sequence[Any]
    panels: Sequence[Panel]
    fixed: Mapping[str, Any]
    """The fields that all cases share."""
    defaults: Mapping[str, Any]

    @property
    def is_numeric(self) -> bool:
        return len(self.values) > 1 and all(type(value) in (int, float) for value in self.values)


def find_axes(rows: pl.DataFrame, x: str | None, sweep_mode: str | None) -> list[Axis]:
    """The one named, or else those that the rows were swept along, newest first."""
    axes: dict[str, Axis] = {}
    swept = rows.drop_nulls("axis").unique("axis", keep="last", maintain_order=True).reverse()
    for name, fields, label, mode in swept.select("axis", "axis_fields", "axis_label", "sweep_mode").rows():
        is_first = mode in SWEEP_MODES and all(axis.suffix != mode for axis in axes.values())
        axes[name] = Axis(name, fields or [name], label or name, mode if is_first else name)
    modes = dict(swept.select("axis", "sweep_mode").rows())
    by_model = {MODEL: Axis(MODEL, [MODEL], MODEL, "model_config")} if rows[MODEL].count() else {}
    if x:
        by_field = {name: Axis(name, [name], name, name) for name in _values_by_field(_newest_cases(rows))}
        named = by_field | by_model | axes
        return [named[match_name("axis", x, named)]]
    if not axes and sweep_mode != "model_config":
        if by_model and not sweep_mode and len(distinct(rows, MODEL)) > 1:
            return [by_model[MODEL]]
        return [_axis_without_sweep(rows)]
    found = [axis for axis in axes.values() if sweep_mode in (None, modes[axis.name])]
    if sweep_mode == "model_config":
        found = found or list(by_model.values())
    if not found:
        there = some_of([f"{modes[name]} over {name}" for name in axes])
        raise InputError(f"no results with the sweep mode {sweep_mode!r} (stored: {there})")
    return found


def _axis_without_sweep(rows: pl.DataFrame) -> Axis:
    """The field with the most values among those that change alone. If none does, the cases themselves."""
    cases = _newest_cases(rows)
    counts = {name: len(values) for name, values in _values_by_field(cases).items()}
    differing = [name for name in counts if counts[name] > 1]
    alone = [
        name for name in differing if len({describe(case | {name: None}) for case in cases}) < len(cases)
    ]
    if differing and not alone:
        return Axis("case", sorted(differing), "case", "token_length", names_cases=True)
    name = max(
        alone or counts,
        key=lambda name: (all(case.get(name) is not None for case in cases), counts[name]),
        default="case",
    )
    return Axis(name, [name] if counts else [], name, "token_length")


def _newest_cases(rows: pl.DataFrame) -> list[dict[str, Any]]:
    return [json.loads(case) for case in distinct(rows, "case")[:5000]]


def _values_by_field(cases: Sequence[Mapping[str, Any]]) -> dict[str, set[str]]:
    """With numeric fields first."""
    values = collections.defaultdict(set)
    for is_numeric in (True, False):
        for name, value in (item for case in cases for item in case.items()):
            if (type(value) in (int, float)) == is_numeric:
                values[name].add(str(value))
    return values


def one_source(rows: pl.DataFrame, like: pl.DataFrame, keep_tags: bool, notice: Notice) -> pl.DataFrame:
    """The rows with the device, timing method and tag of the last row of `like`."""
    advice = {"device": "--gpu-filter", "timing_method": "--run", "tag": "--tag"}
    for column in SOURCE if keep_tags else (*SOURCE, "tag"):
        chosen = like[column][-1]
        if others := [name or NO_TAG for name in rows[column].unique().sort() if name != chosen]:
            shown = f"{column.replace('_', ' ')}, {chosen or NO_TAG}"
            notice(f"Showing the newest {shown}. {advice[column]} picks another: {some_of(others)}.")
        rows = rows.filter(pl.col(column).eq_missing(chosen))
    return rows


def arrange(rows: pl.DataFrame, axis: Axis, keep_tags: bool, notice: Notice) -> Layout:
    rows = rows.with_columns(swept=pl.col("axis").eq_missing(axis.name))
    placed = _place(rows, axis)
    rows = rows.join(placed.cases, on=["case", MODEL], nulls_equal=True, maintain_order="left")
    rows = one_source(rows, rows.sort("swept", maintain_order=True), keep_tags, notice)
    rows = newest(rows.with_columns(pl.col("swept").any().over("family")))

    families = _families_to_show(rows)
    chosen = families[:MAX_PANELS]
    rows = rows.filter(pl.col("family").is_in(chosen))
    settings = {family: dict(placed.families[family]) for family in chosen}
    names = sorted({name for setting in settings.values() for name in setting})
    differing = [name for name in names if len({setting.get(name) for setting in settings.values()}) > 1]
    if len(families) > MAX_PANELS:
        notice(
            f"Showing the newest {MAX_PANELS} of {len(families):,} series over {axis.name}. "
            f"An option picks others, such as --{differing[0].replace('_', '-')} VALUE."
        )
    if rows.select(pl.col("code").n_unique().over("tag").max()).item() > 1:
        notice("These rows come from several versions of the kernel's source. --run picks one.")

    present = _points_to_show(rows, axis, placed.values, notice)
    positions = pl.DataFrame({"x": present}).with_row_index("position")
    rows = rows.join(positions, on="x", maintain_order="left")

    titles = {family: describe({name: settings[family].get(name) for name in differing}) for family in chosen}
    in_order = sorted(chosen, key=lambda family: [sort_key(settings[family].get(name)) for name in differing])
    return Layout(
        axis,
        [placed.values[x] for x in present],
        [Panel(titles[family], rows.filter(family=family)) for family in in_order],
        {
            name: value
            for name, value in _shared_fields(rows, axis).items()
            if name not in (*differing, *axis.fields)
        },
        default_cases(rows).get(rows["kernel"][0], {}),
    )


def _families_to_show(rows: pl.DataFrame) -> list[int]:
    """Newest first. A family is the cases that differ only along the axis."""
    families = rows.group_by("family").agg(
        pl.col("swept").any(), points=pl.col("x").n_unique(), last=pl.col("timestamp").max()
    )
    # Cases that were only benchmarked on their own do not get a panel beside a sweep's.
    for preferred in (pl.col("swept"), pl.col("points") > 1):
        if len(better := families.filter(preferred)):
            families = better
    return families.sort("last", "family", descending=True)["family"].to_list()


def _points_to_show(rows: pl.DataFrame, axis: Axis, values: Sequence[Any], notice: Notice) -> list[int]:
    """Indices into `values`, from left to right."""
    present = rows["x"].unique(maintain_order=True).to_list()
    if all(type(values[x]) in (int, float, type(None)) for x in present):
        present.sort(key=lambda x: sort_key(values[x]))
    elif len(present) > (most := MAX_NAMED_CASES if axis.names_cases else MAX_BARS):
        notice(f"Showing the newest {most} of {len(present):,} values of {axis.name}.")
        present = present[-most:]
    return present


def _shared_fields(rows: pl.DataFrame, axis: Axis) -> dict[str, Any]:
    cases = [json.loads(case) for case in distinct(rows, "case")[:1000]]
    fixed = {name: value for name, value in cases[0].items() if all(c.get(name) == value for c in cases)}
    if len(models := rows[MODEL].unique()) == 1 and models[0] and axis.name != MODEL:
        fixed = {MODEL: models[0]} | fixed
    return fixed


@dataclass(frozen=True)
class _Placed:
    cases: pl.DataFrame
    """Each case that lies on the axis, with indices into the two lists."""
    values: list[Any]
    families: list[tuple[tuple[str, Any], ...]]


def _place(rows: pl.DataFrame, axis: Axis) -> _Placed:
    values: dict[Any, int] = {}
    families: dict[tuple[tuple[str, Any], ...], int] = {}
    found = []
    cases = rows.unique(["case", MODEL], keep="last", maintain_order=True).select(
        "case", MODEL, "model_fields"
    )
    for text, model, model_fields in cases.rows():
        case = {k: brief_value(v) if isinstance(v, list | dict) else v for k, v in json.loads(text).items()}
        if model:
            case[MODEL] = model
        if axis.names_cases:
            spelled = describe({name: case.pop(name, None) for name in axis.fields})
            x: Any = "\n".join(textwrap.wrap(printable(spelled), _CASE_NAME_WIDTH))
        elif all(name in case for name in axis.fields):
            factors = [case.pop(name) for name in axis.fields]
            x = factors[0] if len(factors) == 1 else math.prod(factors)
        else:
            continue
        for name in model_fields or ():  # the model's name says them
            case.pop(name, None)
        family = families.setdefault(tuple(case.items()), len(families))
        found.append((text, model, values.setdefault(x, len(values)), family))
    schema = pl.Schema({"case": pl.String(), MODEL: pl.String(), "x": pl.Int64(), "family": pl.Int64()})
    return _Placed(pl.DataFrame(found, schema, orient="row"), list(values), list(families))
