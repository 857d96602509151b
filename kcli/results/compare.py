"""Whether each case got faster or slower between two sets of rows, judged from their samples."""

import math
from typing import NamedTuple

import numpy as np
import polars as pl

from kcli.core.errors import InputError
from kcli.core.spelling import some_of
from kcli.core.statuses import FAULTS
from kcli.results.selection import CASE, SOURCE, distinct, newest, with_labels

VERDICTS = ("broken", "slower", "unclear", "fixed", "faster", "same")
"""Worst first."""
REGRESSIONS = VERDICTS[:2]

_Z_95 = 1.96
# What one run's samples cannot show. On the H100 the gap between two launches differs by up to 0.3 µs from
# one process to the next, so this covers eight launches; and two cards differed by up to 4.1%.
_LAUNCH_DRIFT_US, _MOST_LAUNCH_DRIFT = 2.5, 0.12
_CARD_DRIFT = 0.05
_KEY = (*CASE, "mode", "provider", *SOURCE)


class Comparison(NamedTuple):
    pairs: pl.DataFrame
    """A row for each case and provider on both sides. Those that are `judged` can be regressions."""
    only_before: int
    only_after: int


def compare(before: pl.DataFrame, after: pl.DataFrame, threshold: float, judge_all: bool) -> Comparison:
    """`threshold` is the smallest change that counts, as a share."""
    sides = pl.concat([before.with_columns(side=0), after.with_columns(side=1)])
    # Labelled together, so that the fields of the newer side complete the older one.
    sides = with_labels(sides.sort("timestamp", maintain_order=True))
    tried = newest(sides, apart=["side"]).filter((pl.col("median_us") > 0) | _failed("status"))
    old, new = (_estimates(tried.filter(side=side)) for side in (0, 1))
    joined = old.join(new, on=_KEY, nulls_equal=True, suffix="_after", maintain_order="right")
    pairs = joined.filter(~(_failed("status") & _failed("status_after")))
    if pairs.is_empty():
        raise InputError(f"no case was timed on both sides: {_difference(before, after)}")

    pairs = pairs.with_columns(
        ratio=pl.col("median_after") / pl.col("median"),
        ratio_low=pl.col("low_after") / pl.col("high"),
        ratio_high=pl.col("high_after") / pl.col("low"),
        same_card=pl.col("card") == pl.col("card_after"),
    )
    # A slower peer is no regression. But where the kernel was not run, as on a CPU, they are all there is.
    is_kernel = pl.col("role_after") == "kernel"
    judged = pl.lit(judge_all) | is_kernel | ~is_kernel.any().over("kernel", *SOURCE)
    pairs = pairs.select(
        *_KEY,
        "ratio",
        "ratio_low",
        "ratio_high",
        "same_card",
        verdict=_verdict(1 + threshold),
        before_us="median",
        after_us="median_after",
        before_status="status",
        after_status="status_after",
        reason=pl.coalesce("reason_after", "reason"),
        judged=judged,
    )
    return Comparison(pairs, len(old) - len(joined), len(new) - len(joined))


def _failed(column: str) -> pl.Expr:
    return pl.col(column).is_in(FAULTS)


def _estimates(rows: pl.DataFrame) -> pl.DataFrame:
    """The median and its 95% interval, by rank, which assumes nothing of the samples' distribution."""
    counts = rows["samples_us"].list.len().fill_null(0).to_numpy()
    # Imported rows have no samples, and keep their percentiles.
    times = pl.col("p20_us", "median_us", "p80_us")
    found = rows.select(
        low=pl.min_horizontal(times), median="median_us", high=pl.max_horizontal(times)
    ).to_numpy(writable=True)
    for count in map(int, np.unique(counts[counts > 0])):  # numpy sorts far faster than polars' lists
        alike = np.flatnonzero(counts == count)
        samples = np.sort(rows["samples_us"].gather(alike).list.to_array(count).to_numpy())
        rank = max(0, round((count - _Z_95 * math.sqrt(count)) / 2) - 1)
        median = (samples[:, (count - 1) // 2] + samples[:, count // 2]) / 2
        found[alike] = np.column_stack([samples[:, rank], median, samples[:, -1 - rank]])
    figures = pl.DataFrame(found, ["low", "median", "high"], orient="row").fill_nan(None)
    throttled = pl.col("flags").list.contains("throttled").fill_null(False)
    return rows.select(*_KEY, "row_id", "role", "status", "reason", "card", throttled=throttled).hstack(
        figures
    )


def _drift() -> pl.Expr:
    """How far, as a share, two runs of the same code may differ beyond their samples' spread."""
    launches = (_LAUNCH_DRIFT_US / pl.min_horizontal("median", "median_after")).clip(0, _MOST_LAUNCH_DRIFT)
    on_a_gpu = pl.col("timing_method").str.starts_with("cuda-events")
    return on_a_gpu * launches + pl.col("same_card").eq_missing(False) * _CARD_DRIFT


def _verdict(limit: float) -> pl.Expr:
    low, high = pl.col("ratio_low"), pl.col("ratio_high")
    was_throttled, is_throttled = pl.col("throttled"), pl.col("throttled_after")
    beyond = pl.max_horizontal(pl.lit(limit), 1 + _drift())
    rules = {
        "broken": _failed("status_after"),
        "fixed": _failed("status"),
        "same": ((low >= 1 / limit) & (high <= limit)) | (pl.col("row_id") == pl.col("row_id_after")),
        "slower": (low > beyond) & (was_throttled | ~is_throttled),
        "faster": (high < 1 / beyond) & (is_throttled | ~was_throttled),
    }
    return pl.coalesce(*(pl.when(rule).then(pl.lit(name)) for name, rule in rules.items()), pl.lit("unclear"))


def _difference(before: pl.DataFrame, after: pl.DataFrame) -> str:
    for column in ("kernel", *SOURCE, "provider", "mode"):
        old, new = distinct(before, column), distinct(after, column)
        if not set(old) & set(new):
            return f"the {column.replace('_', ' ')} is {some_of(old)} on one, and {some_of(new)} on the other"
    return "their cases differ, or have no times; `kcli results show` lists them"
