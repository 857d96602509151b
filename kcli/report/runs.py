"""The stored runs, as a table."""

from collections.abc import Sequence

import polars as pl

from kcli.core.spelling import some_of
from kcli.core.statuses import FAULTS
from kcli.report.table import Section


def summarise_runs(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.group_by("run_id", "tag", maintain_order=True).agg(
        started=pl.col("timestamp").min(),
        kernels=pl.col("kernel").unique(maintain_order=True),
        devices=pl.col("device").unique(maintain_order=True),
        rows=pl.len(),
        failed=pl.col("status").is_in(FAULTS).sum(),
    )


def runs_section(runs: pl.DataFrame, folder: str) -> Section:
    columns = ("run", "tag", "kernels", "device", "rows", "failed")
    lines: list[Sequence[str]] = [
        (run, tag or "-", some_of(kernels, 5), some_of(devices, 2), f"{count:,}", f"{failed:,}")
        for run, tag, _, kernels, devices, count, failed in runs.rows()
    ]
    return Section(f"{len(runs):,} run(s) in {folder}", columns, lines, text_columns=4)
