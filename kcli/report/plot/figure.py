"""One figure: its title, legend, panels and caption. Sizes are in inches."""

import json
import math
import textwrap
from collections.abc import Sequence

import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from kcli.core.spelling import printable
from kcli.report.cells import heading
from kcli.report.plot import panel, strip, style
from kcli.report.plot.layout import Layout
from kcli.report.plot.metrics import Measure
from kcli.report.plot.panel import Trace
from kcli.results.selection import NO_TAG

_CAPTIONED_FLAGS = ("throttled", "launch-gaps", "above-ceiling")  # the bands show noise
_LINE = 0.15
_LEFT, _RIGHT, _BETWEEN = 0.85, 0.2, 0.25
_STRIP, _ABOVE_STRIP = 1.05, 0.16
_CHARACTERS_AN_INCH = 17  # in the caption's size


def draw(title: str, layout: Layout, panels: Sequence[pl.DataFrame], measure: Measure) -> Figure:
    """`panels` holds the measured rows of each of the layout's panels."""
    rows = pl.concat(panels)
    traces = _traces(rows)
    timed = [trace for trace in traces if trace.rows(rows)["y"].count()]
    compared = [strip.with_ratios(own, timed[0]) for own in panels]
    ends = strip.limits(compared, timed) if measure.has_ratios else None
    columns = 2 if len(panels) == 4 else len(panels)
    grid_rows = math.ceil(len(panels) / columns)
    panel_width, panel_height = (5.4, 3.0) if columns == 1 else (3.5, 2.5)
    width = _LEFT + columns * panel_width + (columns - 1) * _BETWEEN + _RIGHT

    several_tags = rows["tag"].n_unique() > 1
    names = [
        printable(
            t.provider + (" (floor)" if t.is_floor else "") + (f", {t.tag or NO_TAG}" if several_tags else "")
        )
        for t in traces
    ]
    base = names[traces.index(timed[0])]
    ratios = f"The strip divides each time by that of {base}; an arrow is beyond its scale."
    handles = [trace.handle(layout) for trace in traces]
    if measure.level:
        names, handles = [*names, measure.level[1]], [*handles, Line2D([], [], **panel.LEVEL)]
    legend_columns = _legend_columns(names, width - _LEFT)
    headings = [_wrap(p.title, panel_width * 0.8) for p in layout.panels]
    caption = [
        line
        for text in _caption(rows, traces, layout, measure, ratios if ends else "")
        for line in _wrap(text, width - 0.3)
    ]
    title_lines = _wrap(title, (width - _LEFT) * 0.62)

    title_height = 0.15 + 0.2 * len(title_lines)
    top = title_height + 0.2 * math.ceil(len(names) / legend_columns) + 0.08
    above, below = _LINE * max(map(len, headings)) + 0.05, _height_under_panel(layout)
    below += _STRIP + _ABOVE_STRIP if ends else 0
    height = top + grid_rows * (above + panel_height + below) + _LINE * len(caption) + 0.08
    figure = Figure((width, height), dpi=200)
    figure.text(_LEFT / width, 1 - 0.12 / height, "\n".join(title_lines), va="top", size=11, weight="bold")
    legend = figure.legend(
        handles,
        ["-"] * len(names),
        ncols=legend_columns,
        loc="upper left",
        borderaxespad=0,
        borderpad=0,
        bbox_to_anchor=(_LEFT / width, 1 - title_height / height),
        columnspacing=1.2,
        handletextpad=0.5,
    )
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(name)  # given earlier, a name that starts with an underscore is hidden
    figure.text(0.15 / width, 0.08 / height, "\n".join(caption), size=7.5, color="#444444", linespacing=1.35)

    for position, (own, lines) in enumerate(zip(panels, headings, strict=True)):
        row, column = divmod(position, columns)
        left = _LEFT + column * (panel_width + _BETWEEN)
        bottom = height - top - row * (above + panel_height + below) - above - panel_height
        axes = figure.add_axes((left / width, bottom / height, panel_width / width, panel_height / height))
        (panel.draw_lines if layout.is_numeric else panel.draw_bars)(axes, own, traces, layout)
        panel.scale_y(axes, panels, measure, layout)
        axes.set_title("\n".join(lines), y=1)
        panel.scale_x(axes, layout)
        _label(axes, measure.label if not column else None, panel_width, panel_height)
        if ends:
            axes.set_xlabel("")
            axes.tick_params(labelbottom=False)
            bottom -= _ABOVE_STRIP + _STRIP
            axes = figure.add_axes((left / width, bottom / height, panel_width / width, _STRIP / height))
            strip.draw_strip(axes, compared[position], timed, layout, ends)
            panel.scale_x(axes, layout)
            _label(axes, "ratio" if not column else None, panel_width, _STRIP)
    return figure


def _label(axes: Axes, y_label: str | None, width: float, height: float) -> None:
    # Left to itself, matplotlib measures every tick to place these.
    axes.xaxis.set_label_coords(0.5, -0.3 / height)
    axes.yaxis.set_label_coords(-0.6 / width, 0.5)
    if y_label:
        axes.set_ylabel(printable(y_label))
    else:
        axes.tick_params(labelleft=False)


def _height_under_panel(layout: Layout) -> float:
    if layout.axis.names_cases:
        return 0.25 + _LINE * max(len(name.splitlines()) for name in layout.values)
    return 0.75 if panel.has_slanted_ticks(layout) else 0.55


def _traces(rows: pl.DataFrame) -> list[Trace]:
    """The kernel under test first, and floors last."""
    shown = rows.filter(pl.col("y").is_not_null() | pl.col("status").is_in(panel.MARKED))
    tags = shown.sort("timestamp", descending=True)["tag"].unique(maintain_order=True).to_list()
    found = shown.unique(["provider", "tag"]).select("role", "provider", "tag").rows()
    found.sort(key=lambda row: (row[0] != "kernel", row[0] == "floor", row[1], -tags.index(row[2])))
    looks = style.looks([provider for _, provider, _ in found])
    traces = []
    for role, provider, tag in found:
        (colour, marker), age = looks[provider], tags.index(tag)
        traces.append(
            Trace(provider, tag, age, role == "floor", style.for_tag(colour, age, len(looks) == 1), marker)
        )
    return traces


def _legend_columns(names: Sequence[str], width: float) -> int:
    """As many as fit, in rows of about equal length."""
    for rows in range(1, len(names)):
        columns = math.ceil(len(names) / rows)
        widest = sorted(map(len, names), reverse=True)[:columns]
        if sum(0.47 + 0.068 * length for length in widest) <= width:
            return columns
    return 1


def _caption(
    rows: pl.DataFrame, traces: Sequence[Trace], layout: Layout, measure: Measure, ratios: str
) -> list[str]:
    absent = rows.filter(
        ~pl.col("provider").is_in([trace.provider for trace in traces]), pl.col("status") != "ok"
    )
    untimed = ", ".join(
        f"{name} ({why})"
        for name, why in absent.select("provider", "status").unique().sort("provider").rows()
    )
    tags = rows["tag"].unique()
    notes = rows.drop_nulls(["y", "note"]).select("provider", "note").unique()
    flags = [flag for flag in _CAPTIONED_FLAGS if rows["flags"].list.contains(flag).any()]
    remarks = (
        measure.caption,
        ratios,
        f"Method: {rows['timing_method'][0]}.",
        *(f"{provider}: {note}." for provider, note in notes.sort("provider", "note").rows()),
        *_figure_ranges(rows),
        f"Some times are flagged {' or '.join(flags)}." if flags else "",
        f"Tag: {tags[0]}." if len(tags) == 1 and tags[0] else "",
        "× marks a case that a provider failed, or does not take."
        if rows["status"].is_in(panel.MARKED).any()
        else "",
        f"Not run: {untimed}." if untimed else "",
    )
    return [heading(layout.fixed, layout.defaults).replace(" ", "  "), " ".join(filter(None, remarks))]


def _figure_ranges(rows: pl.DataFrame) -> list[str]:
    """What the plugin reports of the kernel under test, such as the accuracy that its speed costs."""
    own = rows.filter(pl.col("role") == "kernel", pl.col("extra").str.contains('"figures"', literal=True))
    values: dict[str, list[float]] = {}
    for provider, extra in own.select("provider", "extra").rows():
        for name, value in json.loads(extra).get("figures", {}).items():
            values.setdefault(f"{provider}'s {name}", []).append(value)
    return [
        f"{name}: {' to '.join(dict.fromkeys(f'{end(found):.3g}' for end in (min, max)))}."
        for name, found in values.items()
    ]


def _wrap(text: str, width: float) -> list[str]:
    return textwrap.wrap(printable(text), int(width * _CHARACTERS_AN_INCH), break_on_hyphens=False)
