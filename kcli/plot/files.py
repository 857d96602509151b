"""All the figures of one kernel, as files."""

import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import matplotlib
import polars as pl
from matplotlib.figure import Figure

from kcli.errors import InputError
from kcli.plot import style
from kcli.plot.figure import draw
from kcli.plot.layout import Layout, Notice, arrange, find_axes
from kcli.plot.metrics import METRICS
from kcli.statuses import MODES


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
    rows = rows.drop("samples_us", "extra")
    for axis in find_axes(rows, wanted.x, wanted.sweep_mode):
        layout = arrange(rows, axis, wanted.keep_tags, notice)
        shown = pl.concat(panel.rows for panel in layout.panels)
        for stage in shown["stage"].unique().sort():
            in_stage = shown.filter(pl.col("stage").eq_missing(stage))
            for metric in wanted.metrics:
                for mode in _modes(in_stage, metric, wanted):
                    with matplotlib.rc_context(matplotlib.rcParamsDefault | style.RC):
                        name = " ".join(filter(None, (rows["kernel"][0], stage)))
                        title = f"{name}, {mode}, on {shown['device'][0]}"
                        if figure := _figure(title, layout, in_stage.filter(mode=mode), metric):
                            stem = _file_name(name, metric.replace("-", ""), mode, axis.suffix)
                            path = _save(figure, folder / f"{stem}.{wanted.file_format}")
                            yield Picture(metric, f"{name}, {mode}: {metric} over {axis.label}", path)


def _modes(rows: pl.DataFrame, metric: str, wanted: Wanted) -> list[str]:
    if fullest_only := metric == "memory" and not wanted.every_mode:
        rows = rows.drop_nulls("peak_memory_bytes")
    modes = sorted(rows["mode"].unique(), key=lambda mode: (MODES.index(mode) if mode in MODES else -1, mode))
    return modes[-1:] if fullest_only else modes


def _figure(title: str, layout: Layout, rows: pl.DataFrame, metric: str) -> Figure | None:
    measure = METRICS[metric](rows)
    own = pl.col("row_id").is_in(rows["row_id"].to_list())
    panels = [measure.apply(panel.rows.filter(own)) for panel in layout.panels]
    panels = [panel.with_columns(y=pl.when(pl.col("y").is_finite()).then("y")) for panel in panels]
    return draw(title, layout, panels, measure) if any(panel["y"].count() for panel in panels) else None


def _file_name(*words: str) -> str:
    """Names come from stored rows, so none may lead out of the folder."""
    return "_".join(re.sub(r"[^\w.+-]", "-", word)[:50] for word in words).lstrip(".-")


def _save(figure: Figure, path: Path) -> Path:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with warnings.catch_warnings():
            if path.suffix == ".svg":
                warnings.filterwarnings("ignore", "Glyph .* missing")  # the viewer's fonts set its text
                figure.savefig(path, metadata={"Date": None})
            else:
                figure.savefig(path, pil_kwargs={"compress_level": 3})
    except OSError as error:
        raise InputError(f"cannot write {str(path)!r}: {error.strerror}") from error
    return path
