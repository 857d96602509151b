"""All the figures of one kernel, as files."""

import io
import itertools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import matplotlib
import polars as pl
from matplotlib.figure import Figure

from kcli.core.files import file_name, write_file
from kcli.core.statuses import MODES
from kcli.report.plot import style
from kcli.report.plot.figure import draw
from kcli.report.plot.layout import Layout, Notice, arrange, find_axes
from kcli.report.plot.metrics import METRICS


@dataclass(frozen=True)
class Wanted:
    metrics: Sequence[str]
    x: str | None = None
    sweep_mode: str | None = None
    every_mode: bool = False
    """Also for memory, which is otherwise drawn for the fullest pass alone."""
    keep_tags: bool = False
    """Draw all tags side by side, and not only the newest."""
    file_format: str = "png"


@dataclass(frozen=True)
class Picture:
    metric: str
    title: str
    path: Path


def plot_kernel(rows: pl.DataFrame, wanted: Wanted, folder: Path, notice: Notice) -> Iterator[Picture]:
    """From one kernel's labelled rows. A metric that they have no values for gets no picture."""
    rows = rows.drop("samples_us")
    for axis in find_axes(rows, wanted.x, wanted.sweep_mode):
        layout = arrange(rows, axis, wanted.keep_tags, notice)
        shown = pl.concat(panel.rows for panel in layout.panels)
        for stage, metric in itertools.product(shown["stage"].unique().sort(), wanted.metrics):
            name = " ".join(filter(None, (shown["kernel"][0], stage)))
            in_stage = pl.col("stage").eq_missing(stage)
            for mode in _modes(shown.filter(in_stage), metric, wanted):
                stem = file_name(name, metric.replace("-", ""), mode, axis.suffix)
                path, title = (
                    folder / f"{stem}.{wanted.file_format}",
                    f"{name}, {mode}, on {shown['device'][0]}",
                )
                if _draw_into(path, title, layout, in_stage & (pl.col("mode") == mode), metric):
                    yield Picture(metric, f"{name}, {mode}: {metric} over {axis.label}", path)


def _modes(rows: pl.DataFrame, metric: str, wanted: Wanted) -> list[str]:
    if fullest_only := metric == "memory" and not wanted.every_mode:
        rows = rows.drop_nulls("peak_memory_bytes")
    modes = sorted(rows["mode"].unique(), key=lambda mode: (MODES.index(mode) if mode in MODES else -1, mode))
    return modes[-1:] if fullest_only else modes


def _draw_into(path: Path, title: str, layout: Layout, chosen: pl.Expr, metric: str) -> bool:
    """False, and no file, if the chosen rows have no values of this metric."""
    panels = [panel.rows.filter(chosen) for panel in layout.panels]
    measure = METRICS[metric](pl.concat(panels))
    finite = pl.when(pl.col("y").is_finite()).then("y")
    panels = [measure.apply(panel).with_columns(y=finite) for panel in panels]
    if not any(panel["y"].count() for panel in panels):
        return False
    with matplotlib.rc_context(matplotlib.rcParamsDefault | style.RC):
        _save(draw(title, layout, panels, measure), path)
    return True


def _save(figure: Figure, path: Path) -> None:
    picture = io.BytesIO()
    with warnings.catch_warnings():
        if path.suffix == ".svg":
            warnings.filterwarnings("ignore", "Glyph .* missing")  # the viewer's fonts set its text
            figure.savefig(picture, format="svg", metadata={"Date": None})
        else:
            figure.savefig(picture, format="png", pil_kwargs={"compress_level": 3})
    write_file(path, picture.getvalue())
