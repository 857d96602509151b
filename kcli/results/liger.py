"""Liger-Kernel's benchmark CSV, in both directions. It has a line for each metric, where a row has both."""

import collections
import hashlib
import json
import math
import re
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, NamedTuple

from kcli.core.spelling import format_value, parse_timestamp, unescape_cell
from kcli.results.schema import Row
from kcli.results.tables import read_lines

COLUMNS = (
    "kernel_name", "kernel_provider", "kernel_operation_mode", "metric_name", "metric_unit",
    "x_name", "x_label", "x_value", "y_value_50", "y_value_20", "y_value_80",
    "extra_benchmark_config_str", "gpu_name", "timestamp", "liger_version",
)  # fmt: skip
TIMING_METHOD = "liger-csv"

_Y_COLUMNS = ("y_value_50", "y_value_20", "y_value_80")
_OPTIONAL = ("x_label", "extra_benchmark_config_str", "liger_version")
_UNITS = {"speed": ("ms",), "memory": ("mb", "mib")}  # its MB are MiB
_MODEL_AXIS = "model_config"
_MIB = 1 << 20


class _Line(NamedTuple):
    kernel: str
    provider: str
    mode: str
    device: str
    x_name: str
    x_value: Any
    config: str
    metric: str
    values: tuple[float, ...]
    x_label: str
    timestamp: datetime
    version: str

    @property
    def subject(self) -> tuple[Any, ...]:
        return self[:7]


def read_csv(text: str, run_id: str) -> list[Row]:
    """A row's id follows from what it says, so that the same measurement is never stored twice."""
    by_subject: dict[tuple[Any, ...], dict[str, list[_Line]]] = {}
    for line in dict.fromkeys(read_lines(text, COLUMNS, _parse)):
        by_subject.setdefault(line.subject, collections.defaultdict(list))[line.metric].append(line)
    own = "kcli" if any(provider == "kcli" for _, provider, *_ in by_subject) else "liger"
    rows = []
    for metrics in by_subject.values():
        for repeat in range(max(map(len, metrics.values()))):
            lines = {name: _by_age(found)[repeat] for name, found in metrics.items() if repeat < len(found)}
            rows.append(_row(lines, run_id, own))
    return rows


def _by_age(lines: list[_Line]) -> list[_Line]:
    return sorted(lines, key=lambda line: line.timestamp)


def _parse(cells: Mapping[str, str], separator: str) -> _Line:
    cells = {name: unescape_cell(cell.strip()) for name, cell in cells.items()}
    if empty := [name for name in COLUMNS if not cells[name] and name not in _OPTIONAL]:
        raise ValueError(f"{empty[0]} is empty")
    metric, unit = cells["metric_name"].lower(), cells["metric_unit"]
    if unit.lower() not in _UNITS.get(metric, ()):
        raise ValueError(f"the metric is {metric!r} in {unit!r}, but must be speed in ms or memory in MB")
    try:
        timestamp = parse_timestamp(cells["timestamp"])
    except ValueError:
        raise ValueError(
            f"timestamp is {cells['timestamp']!r}; save that column in the form 2024-09-03 15:31:39"
        ) from None
    try:
        config = json.loads(cells["extra_benchmark_config_str"] or "{}") | {}
    except (ValueError, TypeError):
        raise ValueError("extra_benchmark_config_str is not a JSON object") from None
    x_value: Any = cells["x_value"]
    if re.fullmatch(r"[-+]?\d[\d.,'’\s]*([eE][-+]?\d+)?", x_value):
        if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", x_value):
            raise ValueError(f"x_value is {x_value!r}; save it without a thousands separator")
        number = _number("x_value", x_value, separator)
        x_value = int(number) if number.is_integer() else number
    values = tuple(_number(name, cells[name], separator) for name in _Y_COLUMNS)
    return _Line(
        kernel=cells["kernel_name"],
        provider=cells["kernel_provider"],
        mode=cells["kernel_operation_mode"].lower(),
        device=cells["gpu_name"],
        x_name=cells["x_name"],
        x_value=x_value,
        config=json.dumps(config, sort_keys=True),
        metric=metric,
        values=values,
        x_label=cells["x_label"],
        timestamp=timestamp,
        version=cells["liger_version"],
    )


def _number(column: str, text: str, separator: str) -> float:
    """Where commas do not separate cells, they may be decimal points."""
    try:
        number = float(text if separator == "," else text.replace(",", "."))
    except ValueError:
        number = math.nan
    if not math.isfinite(number) or (column != "x_value" and not 0 <= number < 1e12):
        raise ValueError(f"{column} is {text!r}, but must be a plain number, without thousands separators")
    return number


def _row(lines: Mapping[str, _Line], run_id: str, own: str) -> Row:
    """`own` is the provider that the file is about."""
    speed, memory = lines.get("speed"), lines.get("memory")
    first = speed or lines["memory"]
    params: dict[str, Any] = json.loads(first.config)
    extra: dict[str, Any] = {"axis_label": first.x_label or first.x_name}
    if first.x_name == _MODEL_AXIS:
        extra |= {"sweep_mode": _MODEL_AXIS, "axis": "model", "model": str(first.x_value)}
    else:
        extra |= {"sweep_mode": "token_length", "axis": first.x_name}
        params[first.x_name] = first.x_value
    # To five digits, since a spreadsheet saves no more than it shows.
    said = [
        (m, line.timestamp.isoformat(), [f"{v:.4e}" for v in line.values])
        for m, line in sorted(lines.items())
    ]
    role = "kernel" if first.provider == own else "peer"
    row = Row(
        row_id=hashlib.sha256(json.dumps([first.subject, said]).encode()).hexdigest()[:32],
        run_id=run_id,
        timestamp=max(line.timestamp for line in lines.values()),
        tag=None,
        kernel=first.kernel,
        stage=None,
        provider=first.provider,
        role=role,
        mode=first.mode,
        params=params,
        seed=0,
        timing_method=TIMING_METHOD,
        device=first.device,
        driver=None,
        versions={"liger-kernel": first.version} if first.version else {},
        git_commit=None,
        extra=extra,
    )
    if speed:
        row.median_us, row.p20_us, row.p80_us = (1000 * value for value in speed.values)
    if memory:
        row.peak_memory_bytes = round(memory.values[0] * _MIB)
    # What the columns have no place for, so that an export gives the same lines back.
    extra["liger"] = {
        metric: [*line.values, line.timestamp.isoformat(), line.version, line.config]
        for metric, line in lines.items()
    }
    return row


def to_records(rows: Iterable[Row]) -> list[dict[str, Any]]:
    """Rows without a time or a peak are left out: the format has no status."""
    records = []
    for row in rows:
        x_name, x_value, config = _x_axis(row)
        shared = [row.timestamp.isoformat(), row.versions.get("liger-kernel", ""), json.dumps(config)]
        measured: dict[str, list[Any]] = {}
        if row.median_us is not None:
            measured["speed"] = [(us or 0) / 1000 for us in (row.median_us, row.p20_us, row.p80_us)] + shared
        if row.peak_memory_bytes is not None:
            measured["memory"] = [row.peak_memory_bytes / _MIB] * 3 + shared
        measured = row.extra.get("liger", measured)
        for metric in (metric for metric in _UNITS if metric in measured):
            *values, timestamp, version, config_text = measured[metric]
            cells = (
                ".".join(filter(None, (row.kernel, row.stage))), row.provider, row.mode, metric,
                "ms" if metric == "speed" else "MB", x_name, row.extra.get("axis_label", x_name), x_value,
                *values, config_text, row.device, f"{datetime.fromisoformat(timestamp):%Y-%m-%d %H:%M:%S}",
                version,
            )  # fmt: skip
            records.append(dict(zip(COLUMNS, cells, strict=True)))
    return records


def _x_axis(row: Row) -> tuple[str, Any, dict[str, Any]]:
    """Its name and value, and the other fields."""
    axis = row.extra.get("axis")
    value: Any
    if axis == "model" and "model" in row.extra:
        name, value, fields = _MODEL_AXIS, row.extra["model"], row.extra.get("model_fields", [])
    elif fields := row.extra.get("axis_fields"):
        name, value = "BT", math.prod(row.params[field] for field in fields)
    else:
        numeric = (name for name, value in row.params.items() if type(value) in (int, float))
        name = axis or next(numeric, next(iter(row.params), "case"))
        value, fields = format_value(row.params.get(name, 0)), [name]
    return name, value, {field: v for field, v in row.params.items() if field not in fields}
