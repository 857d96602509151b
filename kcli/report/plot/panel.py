"""Drawing one panel: lines or bars, the cases that failed, and the scales."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from kcli.core.spelling import format_value
from kcli.core.statuses import FAULTS
from kcli.report.plot import style
from kcli.report.plot.layout import Layout
from kcli.report.plot.metrics import Measure

MARKED = (*FAULTS, "unsupported")
LEVEL: dict[str, Any] = {"color": "#333333", "linewidth": 0.9, "linestyle": (0, (6, 3))}
MOST_MARKERS = 40
_MOST_TICKS = 12
_GROUP_WIDTH = 0.8  # of bars
_MARK_ROW = 0.07  # of the panel's height


class Trace(NamedTuple):
    """One line, or one bar in each group."""

    provider: str
    tag: str | None
    variant: int
    is_floor: bool
    colour: str
    marker: str

    def rows(self, rows: pl.DataFrame) -> pl.DataFrame:
        return rows.filter(pl.col("tag").eq_missing(self.tag), provider=self.provider).sort("position")

    @property
    def line(self) -> dict[str, Any]:
        dashes = "dotted" if self.is_floor else style.DASHES[self.variant % len(style.DASHES)]
        return {
            "color": self.colour,
            "marker": self.marker,
            "linestyle": dashes,
            "mfc": "white" if self.variant else self.colour,
        }

    @property
    def bar(self) -> dict[str, Any]:
        hatch = style.HATCHES[self.variant % len(style.HATCHES)]
        return {
            "facecolor": self.colour,
            "hatch": hatch,
            "edgecolor": "white",
            "linewidth": 0,
        }

    def handle(self, layout: Layout) -> Artist:
        return Line2D([], [], **self.line) if layout.is_numeric else Patch(**self.bar)


def draw_lines(axes: Axes, rows: pl.DataFrame, traces: Sequence[Trace], layout: Layout) -> None:
    values, failing = np.array(layout.values, dtype=float), 0
    for order, trace in enumerate(traces):
        own = trace.rows(rows)
        x, (y, low, high) = values[own["position"].to_numpy()], own.select("y", "low", "high").to_numpy().T
        line: dict[str, Any] = trace.line | ({"marker": ""} if len(own) > MOST_MARKERS else {})
        axes.plot(x, y, zorder=3 - order / len(traces), **line)  # the kernel under test lies on top
        axes.fill_between(x, low, high, where=np.isfinite(y), color=line["color"], alpha=0.2, linewidth=0)
        if len(failed := own.filter(pl.col("status").is_in(MARKED))):
            height, failing = 0.98 - _MARK_ROW * failing, failing + 1
            at = values[failed["position"].to_numpy()]
            place: dict[str, Any] = {"color": line["color"], "transform": axes.get_xaxis_transform()}
            axes.plot(at, [height] * len(at), "x", markersize=5, mew=1.5, clip_on=False, **place)
            for spot, status in zip(at, failed["status"], strict=True) if len(own) <= _MOST_TICKS else ():
                word = "n/a" if status == "unsupported" else status
                axes.text(spot, height - 0.02, word, ha="center", va="top", fontsize=6, **place)


def scale_x(axes: Axes, layout: Layout) -> None:
    (_scale_numbers if layout.is_numeric else _scale_names)(axes, layout)


def _scale_numbers(axes: Axes, layout: Layout) -> None:
    values = np.array(layout.values, dtype=float)
    if values[0] > 0 and values[-1] / values[0] >= 4:
        axes.set_xscale("log", base=2)
        margin = (values[-1] / values[0]) ** 0.05
        axes.set_xlim(values[0] / margin, values[-1] * margin)
        spots = np.log(values)
    else:
        axes.set_xlim(values[0] - np.ptp(values) / 20, values[-1] + np.ptp(values) / 20)
        spots = values
    axes.xaxis.set_minor_locator(NullLocator())
    is_crowded = min(len(values), _MOST_TICKS) * (len(f"{values[-1]:.10g}") + 1) > _room(layout)
    axes.xaxis.set_major_formatter(
        FuncFormatter(lambda value, _: _short(value) if is_crowded else f"{value:.10g}")
    )
    if len(values) <= MOST_MARKERS:
        ticks = [0]
        for position, spot in enumerate(spots):  # the swept values, but for those that would overlap
            if spot - spots[ticks[-1]] >= np.ptp(spots) / _MOST_TICKS:
                ticks.append(position)
            elif len(_short(values[position])) < len(_short(values[ticks[-1]])):
                ticks[-1] = position  # 4096, rather than 4095
        axes.set_xticks(values[ticks])
    axes.set_xlabel(layout.axis.label)


def draw_bars(axes: Axes, rows: pl.DataFrame, traces: Sequence[Trace], layout: Layout) -> None:
    width = _GROUP_WIDTH / len(traces)
    for order, trace in enumerate(traces):
        own = trace.rows(rows).with_columns(spot=bar_spots(pl.col("position"), order, traces))
        spots, y, low, high = own.drop_nulls("y").select("spot", "y", "low", "high").to_numpy().T
        axes.bar(spots, y, width * 0.92, **trace.bar)
        axes.vlines(spots, low, high, color="black", linewidth=0.8)
        for spot, status in own.filter(pl.col("status").is_in(MARKED)).select("spot", "status").rows():
            axes.text(
                spot,
                0.01,
                f"× {status}",
                transform=axes.get_xaxis_transform(),
                rotation=90,
                ha="center",
                va="bottom",
                fontsize=7,
                color=trace.bar["facecolor"],
            )


def bar_spots(positions: Any, order: int, traces: Sequence[Trace]) -> Any:
    return positions + _GROUP_WIDTH * ((order + 0.5) / len(traces) - 0.5)


def _scale_names(axes: Axes, layout: Layout) -> None:
    slanted: dict[str, Any] = {"rotation": 25, "ha": "right", "rotation_mode": "anchor"}
    names = [format_value(value) for value in layout.values]
    axes.set_xticks(range(len(names)), names, **(slanted if has_slanted_ticks(layout) else {}))
    axes.set_xlim(-0.6, len(names) - 0.4)
    if not (has_slanted_ticks(layout) or layout.axis.names_cases):
        axes.set_xlabel(layout.axis.label)


def has_slanted_ticks(layout: Layout) -> bool:
    if layout.is_numeric or layout.axis.names_cases:
        return False
    return max(len(format_value(value)) for value in layout.values) * len(layout.values) > _room(layout)


def _room(layout: Layout) -> int:
    """The characters that fit under a panel."""
    return 60 if len(layout.panels) == 1 else 40


def scale_y(axes: Axes, panels: Sequence[pl.DataFrame], measure: Measure, layout: Layout) -> None:
    """The same for all panels, with room at the top for the marks of failed cases."""
    drawn = pl.concat(panels).drop_nulls("y")
    levels = [measure.level[0]] if measure.level else []
    ends = [
        *drawn.select(
            pl.min_horizontal("y", "low").min(), pl.max_horizontal("y", "high").max().alias("top")
        ).row(0)
    ]
    least, most = min(ends + levels), max(ends + levels)
    failing = max(
        len(rows.filter(pl.col("status").is_in(MARKED)).unique(["provider", "tag"])) for rows in panels
    )
    stretch = 1 / max(0.5, 0.94 - (_MARK_ROW * failing if layout.is_numeric else 0))
    if measure.logarithmic and least > 0 and most / least > 8:
        axes.set_yscale("log")
        bottom = (
            least / (most / least) ** 0.05 if layout.is_numeric else 10 ** math.floor(math.log10(least * 0.7))
        )
        axes.set_ylim(bottom, bottom * (most / bottom) ** stretch)
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if most / bottom < 500 else (1,)))
        axes.yaxis.set_minor_locator(NullLocator())
    else:
        axes.set_ylim(0, most * stretch or 1)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axes.grid(axis="both" if layout.is_numeric else "y")
    if measure.level:
        axes.axhline(measure.level[0], **LEVEL)


def _short(value: float) -> str:
    """As it can be typed."""
    for suffix, size in (("M", 1 << 20), ("k", 1 << 10)):
        if value and value % size == 0:
            return f"{value // size:.0f}{suffix}"
    return f"{value:.10g}"
