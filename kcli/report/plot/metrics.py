"""What a figure shows of a row: a value `y`, and a band from `low` to `high`."""

from collections.abc import Callable
from dataclasses import dataclass

import polars as pl

from kcli.core.statuses import RACED_ROLES
from kcli.results import liger

_MEDIAN, _P20, _P80 = pl.col("median_us"), pl.col("p20_us"), pl.col("p80_us")
_BANDS = "Medians, with p20 to p80."


@dataclass(frozen=True)
class Measure:
    """A metric, as it applies to one figure's rows."""

    label: str
    apply: Callable[[pl.DataFrame], pl.DataFrame]
    caption: str = _BANDS
    logarithmic: bool = True
    """Where the values span a wide range."""
    level: tuple[float, str] | None = None
    """A horizontal line, and its name."""
    has_ratios: bool = False
    """In a strip under each panel."""


def _columns(y: pl.Expr, low: pl.Expr, high: pl.Expr) -> Callable[[pl.DataFrame], pl.DataFrame]:
    return lambda rows: rows.with_columns(y=y, low=low, high=high)


def _speed(rows: pl.DataFrame) -> Measure:
    unit, size = ("ms", 1000) if (rows.select(_MEDIAN.max()).item() or 0) >= 10_000 else ("µs", 1)
    return Measure(
        f"time of a call ({unit})", _columns(_MEDIAN / size, _P20 / size, _P80 / size), has_ratios=True
    )


def _memory(rows: pl.DataFrame) -> Measure:
    mib = pl.col("peak_memory_bytes") / 2**20
    kind = "peak" if (rows["timing_method"] == liger.TIMING_METHOD).any() else "peak extra"
    return Measure(f"{kind} memory (MiB)", _columns(mib, mib, mib), caption="")


def _bandwidth(rows: pl.DataFrame) -> Measure:
    rate = pl.col("gb_per_s")
    ceiling = rows.select(pl.col("ceilings").struct.field("bytes_per_second").median() / 1e9).item()
    return Measure(
        "bandwidth (GB/s)",
        _columns(rate, rate * _MEDIAN / _P80, rate * _MEDIAN / _P20),
        caption=f"The least traffic that a case needs, over its time. {_BANDS}",
        logarithmic=False,
        level=(ceiling, f"measured ceiling, {ceiling:,.0f} GB/s") if ceiling else None,
    )


def _speedup(rows: pl.DataFrame) -> Measure:
    """Of the kernel under test over each peer. If it has no time, the first that has one stands in."""
    timed = rows.filter(_MEDIAN.is_not_null(), pl.col("role").is_in(RACED_ROLES))
    subject = next(iter(timed.sort(pl.col("role") != "kernel", maintain_order=True)["provider"]), "")
    is_subject, point = pl.col("provider") == subject, ("position", "tag")
    median, p20, p80 = (time.filter(is_subject).first().over(point) for time in (_MEDIAN, _P20, _P80))
    ratios = _columns(pl.when(~is_subject).then(_MEDIAN / median), _P20 / p80, _P80 / p20)

    def apply(panel: pl.DataFrame) -> pl.DataFrame:
        return ratios(panel).filter(
            pl.col("role").is_in(RACED_ROLES), ~is_subject | (pl.col("status") != "ok")
        )

    caption = f"Above 1, {subject} is faster. Ratios of medians, with those of p20 and p80."
    return Measure(f"speed-up of {subject} over each (×)", apply, caption, level=(1, "as fast"))


METRICS: dict[str, Callable[[pl.DataFrame], Measure]] = {
    "speed": _speed,
    "memory": _memory,
    "bandwidth": _bandwidth,
    "speed-up": _speedup,
}
