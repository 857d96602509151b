"""One stored row: a case, a provider and a mode. docs/toolkit/results.md describes each column."""

import dataclasses
import json
import uuid
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import polars as pl

SCHEMA_VERSION = 1

# Released: columns and their dtypes never change. A new field goes into `extra`.
SCHEMA = pl.Schema(
    {
        "schema_version": pl.Int32(),
        "row_id": pl.String(),
        "run_id": pl.String(),
        "timestamp": pl.Datetime("us", "UTC"),
        "tag": pl.String(),
        "kernel": pl.String(),
        "stage": pl.String(),
        "provider": pl.String(),
        "role": pl.String(),
        "mode": pl.String(),
        "params": pl.String(),
        "seed": pl.Int64(),
        "status": pl.String(),
        "reason": pl.String(),
        "note": pl.String(),
        "median_us": pl.Float64(),
        "p20_us": pl.Float64(),
        "p80_us": pl.Float64(),
        "samples_us": pl.List(pl.Float64()),
        "host_us": pl.Float64(),
        "peak_memory_bytes": pl.Int64(),
        "gb_per_s": pl.Float64(),
        "tflop_per_s": pl.Float64(),
        "ceiling_share": pl.Float64(),
        "speedup": pl.Float64(),
        "flags": pl.List(pl.String()),
        "max_error": pl.Float64(),
        "margin": pl.Float64(),
        "checked_part": pl.String(),
        "timing_method": pl.String(),
        "device": pl.String(),
        "driver": pl.String(),
        "versions": pl.String(),
        "git_commit": pl.String(),
        "extra": pl.String(),
    }
)
JSON_COLUMNS = ("params", "versions", "extra")


@dataclasses.dataclass(kw_only=True)
class Row:
    schema_version: int = SCHEMA_VERSION
    row_id: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    run_id: str
    timestamp: datetime = dataclasses.field(default_factory=lambda: datetime.now(UTC))
    tag: str | None
    kernel: str
    stage: str | None
    provider: str
    role: str
    mode: str
    params: dict[str, Any]
    seed: int
    status: str = "ok"
    reason: str | None = None
    note: str | None = None
    median_us: float | None = None
    p20_us: float | None = None
    p80_us: float | None = None
    samples_us: list[float] = dataclasses.field(default_factory=list)
    host_us: float | None = None
    peak_memory_bytes: int | None = None
    gb_per_s: float | None = None
    tflop_per_s: float | None = None
    ceiling_share: float | None = None
    speedup: float | None = None
    flags: list[str] = dataclasses.field(default_factory=list)
    max_error: float | None = None
    margin: float | None = None
    checked_part: str | None = None
    timing_method: str
    device: str
    driver: str | None
    versions: dict[str, str]
    git_commit: str | None
    extra: dict[str, Any] = dataclasses.field(default_factory=dict)


def new_run_id() -> str:
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:8]}"


def to_frame(rows: Sequence[Row]) -> pl.DataFrame:
    records = [
        vars(row) | {name: json.dumps(getattr(row, name), sort_keys=True) for name in JSON_COLUMNS}
        for row in rows
    ]
    return pl.DataFrame(records, schema=SCHEMA)


def to_rows(frame: pl.DataFrame) -> list[Row]:
    return [
        Row(**record | {name: _parsed(record[name]) for name in JSON_COLUMNS})
        for record in frame.select(SCHEMA.names()).to_dicts()
    ]


def _parsed(text: str | None) -> Any:
    return json.loads(text or "null") or {}
