"""Whether each case got faster or slower between two sets of rows, judged from their samples."""

import math
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from kcli.core.errors import InputError
from kcli.core.spelling import some_of
from kcli.core.statuses import FAULTS, OWN_ROLES
from kcli.results.selection import CASE, SOURCE, default_cases, distinct, newest, with_labels

VERDICTS = ("broken", "slower", "absent", "throttled", "unclear", "new", "fixed", "faster", "same")
"""Worst first."""
REGRESSIONS = VERDICTS[:2]
NOT_COMPARED = ("absent", "throttled", "new")
COMPARED = tuple(verdict for verdict in VERDICTS if verdict not in NOT_COMPARED)

_Z_95 = 1.96
# What one run's samples cannot show. On the H100 the gap between two launches differs by up to 0.3 µs from
# one process to the next, so this covers eight launches; and two cards differed by up to 4.1%.
_LAUNCH_DRIFT_US, _MOST_LAUNCH_DRIFT = 2.5, 0.12
_CARD_DRIFT = 0.05
_MOST_THROTTLING = 2  # a lowered clock explains no greater ratio
_KEY = (*CASE, "mode", "provider", *SOURCE)


class Comparison(NamedTuple):
    pairs: pl.DataFrame
    """A row for each case and provider that either side ran. Those that are `judged` decide."""
    not_run: list[str]
    """The kernels whose own code neither side ran, as on a CPU. Their peers are judged instead."""
    defaults: dict[str, dict[str, Any]]

    def count(self, *verdicts: str) -> int:
        return len(self.pairs.filter("judged", pl.col("verdict").is_in(verdicts)))

    @property
    def is_partial(self) -> bool:
        """Whether a regression may hide in what was not compared. A few new cases are to be expected."""
        return bool(self.count("absent", "throttled")) or 2 * self.count("new") > self.count(*VERDICTS)


def compare(before: pl.DataFrame, after: pl.DataFrame, threshold: float, judge_all: bool) -> Comparison:
    """`threshold` is the smallest change that counts, as a share."""
    sides = pl.concat([before.with_columns(side=0), after.with_columns(side=1)])
    # Labelled together, so that the fields of the newer side complete the older one.
    sides = newest(with_labels(sides.sort("timestamp", maintain_order=True)), apart=["side"])
    old, new = (_estimates(sides.filter(side=side)) for side in (0, 1))
    joined = old.join(
        new,
        on=_KEY,
        how="full",
        nulls_equal=True,
        suffix="_after",
        coalesce=True,
        maintain_order="right_left",
    )
    too_large = pl.col("status").eq_missing("oom") & pl.col("status_after").eq_missing("oom")
    pairs = joined.filter(pl.col("ran") | pl.col("ran_after"), ~too_large).with_columns(
        ratio=pl.col("median_after") / pl.col("median"),
        ratio_low=pl.col("low_after") / pl.col("high"),
        ratio_high=pl.col("high_after") / pl.col("low"),
        same_card=pl.col("card") == pl.col("card_after"),
        is_own=pl.coalesce("role_after", "role").is_in(OWN_ROLES),
    )
    # A slower peer is no regression. But where neither side ran the kernel, they are all there is.
    stands_in = ~pl.col("is_own").any().over("kernel", *SOURCE)
    not_run = [] if judge_all else distinct(pairs.filter(stands_in), "kernel")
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
        judged=pl.lit(judge_all) | pl.col("is_own") | stands_in,
    )
    if pairs["verdict"].is_in(("absent", "new")).all():
        raise InputError(f"no case was timed on both sides: {_difference(before, after)}")
    return Comparison(pairs, not_run, default_cases(sides))


def median_rank(count: int) -> int:
    """The median's 95% confidence interval runs from this index of sorted samples to its mirror image."""
    return max(0, round((count - _Z_95 * math.sqrt(count)) / 2) - 1)


def _failed(column: str) -> pl.Expr:
    return pl.col(column).is_in(FAULTS).fill_null(False)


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
        rank = median_rank(count)
        median = (samples[:, (count - 1) // 2] + samples[:, count // 2]) / 2
        found[alike] = np.column_stack([samples[:, rank], median, samples[:, -1 - rank]])
    figures = pl.DataFrame(found, ["low", "median", "high"], orient="row").fill_nan(None)
    throttled = pl.col("flags").list.contains("throttled").fill_null(False)
    ran = (pl.col("median_us") > 0).fill_null(False) | _failed("status")
    kept = ("row_id", "role", "status", "reason", "card")
    return rows.select(*_KEY, *kept, throttled=throttled, ran=ran).hstack(figures)


def _drift() -> pl.Expr:
    """How far, as a share, two runs of the same code may differ beyond their samples' spread."""
    launches = (_LAUNCH_DRIFT_US / pl.min_horizontal("median", "median_after")).clip(0, _MOST_LAUNCH_DRIFT)
    on_a_gpu = pl.col("timing_method").str.starts_with("cuda-events")
    return on_a_gpu * launches + pl.col("same_card").eq_missing(False) * _CARD_DRIFT


def _verdict(limit: float) -> pl.Expr:
    low, high = pl.col("ratio_low"), pl.col("ratio_high")
    was_throttled, is_throttled = pl.col("throttled"), pl.col("throttled_after")
    beyond = pl.max_horizontal(pl.lit(limit), 1 + _drift())
    has_run, had_run = pl.col("ran_after").fill_null(False), pl.col("ran").fill_null(False)
    rules = {
        "broken": _failed("status_after") | (~has_run & (pl.col("status_after") != "ok")),
        "absent": ~has_run,
        "new": ~had_run,
        "fixed": _failed("status"),
        "same": ((low >= 1 / limit) & (high <= limit)) | (pl.col("row_id") == pl.col("row_id_after")),
        "throttled": low.is_between(beyond, _MOST_THROTTLING) & is_throttled & ~was_throttled,
        "slower": low > beyond,
        "faster": (high < 1 / beyond) & (is_throttled | ~was_throttled | (high < 1 / _MOST_THROTTLING)),
    }
    return pl.coalesce(*(pl.when(rule).then(pl.lit(name)) for name, rule in rules.items()), pl.lit("unclear"))


def _difference(before: pl.DataFrame, after: pl.DataFrame) -> str:
    for column in ("kernel", *SOURCE, "provider", "mode"):
        old, new = distinct(before, column), distinct(after, column)
        if not set(old) & set(new):
            return f"the {column.replace('_', ' ')} is {some_of(old)} on one, and {some_of(new)} on the other"
    return "their cases differ, or have no times; `kcli results show` lists them"
