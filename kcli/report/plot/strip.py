"""The strip under a panel of times: each one over the first trace's, which parts lines that overlap above."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.markers import MarkerStyle
from matplotlib.path import Path
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator
from matplotlib.transforms import Affine2D

from kcli.report.plot.layout import Layout
from kcli.report.plot.panel import MOST_MARKERS, Trace, bar_spots

_CLOSE = 2  # if a rival is within this ratio, those that are further off leave the scale
_LEAST_SPAN = 1.02
_ARROW = Path([(0, -1), (0, 1), (-0.45, 0.3), (0, 1), (0.45, 0.3)])


def with_ratios(rows: pl.DataFrame, base: Trace) -> pl.DataFrame:
    times = base.rows(rows).select("position", base="y")
    return rows.join(times, on="position", how="left").with_columns(ratio=pl.col("y") / pl.col("base"))


def limits(panels: Sequence[pl.DataFrame], traces: Sequence[Trace]) -> tuple[float, float] | None:
    """The same for all panels. None if there is nothing to compare."""
    rows = pl.concat(panels)
    rivals = [
        ratios for trace in traces[1:] if len(ratios := trace.rows(rows)["ratio"].drop_nulls().to_numpy())
    ]
    if not rivals:
        return None
    close = [ratios for ratios in rivals if 1 / _CLOSE <= np.median(ratios) <= _CLOSE]
    shown = np.concatenate(close or rivals)
    shown = shown.clip(1 / _CLOSE, _CLOSE) if close else shown
    low, high = min(shown.min(), 1 / _LEAST_SPAN), max(shown.max(), _LEAST_SPAN)
    margin = (high / low) ** 0.12
    return low / margin, high * margin


def draw_strip(
    axes: Axes, rows: pl.DataFrame, traces: Sequence[Trace], layout: Layout, ends: tuple[float, float]
) -> None:
    low, high = ends
    axes.axhline(1, color=traces[0].colour, linestyle=traces[0].line["linestyle"], linewidth=1.2)
    for order, trace in list(enumerate(traces))[1:]:
        own = trace.rows(rows)
        positions, ratios = own["position"].to_numpy(), own["ratio"].to_numpy()
        x = (
            np.array(layout.values, float)[positions]
            if layout.is_numeric
            else bar_spots(positions, order, traces)
        )
        changes: dict[str, Any] = {"marker": ""} if len(own) > MOST_MARKERS else {}
        axes.plot(x, ratios, **trace.line | (changes if layout.is_numeric else {"linestyle": ""}))
        # Side by side, where several would share a spot.
        shift = (order - len(traces) / 2) / 3 if layout.is_numeric else 0
        for beyond, edge, angle in ((ratios > high, high, 0), (ratios < low, low, 180)):
            at = x[beyond][:: 1 + len(own) // MOST_MARKERS]
            arrow = MarkerStyle(_ARROW, transform=Affine2D().rotate_deg(angle).translate(shift, 0))
            axes.plot(
                at, [edge] * len(at), ls="", marker=arrow, color=trace.colour, mfc="none", ms=8, clip_on=False
            )
    axes.set_yscale("log")
    axes.set_ylim(low, high)
    axes.yaxis.set_major_locator(
        LogLocator(subs=(1, 3) if high / low < 200 else (1,))
        if high / low > 6
        else MaxNLocator(5, steps=(1, 2, 5, 10))
    )
    axes.yaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.3g}×"))
    axes.grid(axis="both" if layout.is_numeric else "y")
