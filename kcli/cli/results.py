"""`kcli results list`, `show`, `export` and `import`."""

import io
import sys
from typing import Annotated

import typer

from kcli.cli import options
from kcli.cli.output import emit, notice
from kcli.core.errors import InputError, match_name
from kcli.core.files import write_file
from kcli.core.spelling import some_of
from kcli.report.table import as_text

app = typer.Typer(help="List, show, export and import stored results.", rich_markup_mode=None)

_Tags = Annotated[list[str] | None, typer.Option("--tag", metavar="TEXT,...", help="Only these tags.")]
_EXPORTS = ("csv", "json", "parquet", "liger")


@app.command("list")
def list_runs(
    kernel: options.StoredKernels = None,
    tag: _Tags = None,
    device: options.StoredDevice = None,
    results: options.Results = "results",
    output_format: options.Format = "table",
    debug: options.Debug = False,
) -> None:
    """Show the stored runs, oldest first."""
    from kcli.report.runs import runs_section, summarise_runs
    from kcli.results.selection import narrow_all
    from kcli.results.store import read_results

    rows = narrow_all(read_results(options.path(results)), kernel=kernel, tag=tag, device=device)
    runs = summarise_runs(rows)
    emit(output_format, runs.to_dicts(), [runs_section(runs, results)])


@app.command()
def show(
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="[TAG|RUN]", help="Else the latest run; with a filter, all.", show_default=False
        ),
    ] = None,
    kernel: options.StoredKernels = None,
    tag: _Tags = None,
    provider: options.Providers = None,
    mode: options.Modes = None,
    device: options.StoredDevice = None,
    results: options.Results = "results",
    output_format: options.Format = "table",
    debug: options.Debug = False,
) -> None:
    """Show the times of a tag or a run."""
    from kcli.report.bench import bench_sections
    from kcli.report.timings import timing_sections
    from kcli.results import selection
    from kcli.results.schema import to_rows

    folder = options.path(results)
    filters = {"kernel": kernel, "tag": tag, "device": device, "mode": mode, "provider": provider}
    if name is None:
        found = selection.narrow(
            selection.read_some(folder), "run_id", [] if any(filters.values()) else ["latest"]
        )
    else:
        (found,) = selection.find_runs(folder, [name])
    found = selection.newest(selection.with_labels(selection.narrow_all(found, **filters)))
    rows = to_rows(found.with_columns(params="case"))
    is_one_case = found.n_unique(["kernel", "case", "model", "tag", *selection.SOURCE]) == 1
    sections = bench_sections(rows) if is_one_case else timing_sections(rows, output_format == "table")
    emit(output_format, [vars(row) for row in rows], sections)


@app.command()
def export(
    file: Annotated[str | None, typer.Argument(help="Else stdout.", show_default=False)] = None,
    output: Annotated[str | None, typer.Option("--output", "-o", hidden=True)] = None,
    file_format: Annotated[
        str | None,
        typer.Option("--format", metavar="|".join(_EXPORTS), help="Else by FILE's suffix, or csv."),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace FILE if it exists.")] = False,
    kernel: options.StoredKernels = None,
    tag: _Tags = None,
    run: options.StoredRuns = None,
    provider: options.Providers = None,
    mode: options.Modes = None,
    device: options.StoredDevice = None,
    results: options.Results = "results",
    debug: options.Debug = False,
) -> None:
    """Write stored rows to one file. `import` takes each format back."""
    from kcli.results import liger, selection
    from kcli.results.schema import to_rows

    if file and output:
        raise InputError(f"name one file, not {file!r} and {output!r}; --run and --tag pick the rows")
    path = options.path(name, "FILE") if (name := file or output) and name != "-" else None
    if path and not file_format and not path.suffix:
        raise InputError(
            f"{name!r} has no suffix to tell the format; give --format. --run and --tag pick rows"
        )
    chosen = match_name("format", file_format or (path.suffix[1:] if path else "csv"), _EXPORTS)
    if path and path.exists() and not overwrite:
        raise InputError(f"{name!r} exists; --overwrite replaces it")
    if chosen == "parquet" and not path:
        raise InputError("parquet is not text, so name a file for it")
    rows = selection.narrow_all(
        selection.read_some(options.path(results)),
        kernel=kernel,
        run_id=run,
        tag=tag,
        device=device,
        mode=mode,
        provider=provider,
    )

    if chosen == "parquet":
        rows.write_parquet(buffer := io.BytesIO())
        content, count = buffer.getvalue(), len(rows)
    else:
        if chosen == "liger":  # which has no place for a run or a tag
            records = liger.to_records(to_rows(selection.newest(selection.with_labels(rows), apart=())))
        else:
            records = [vars(row) for row in to_rows(rows)]
        if not records:
            raise InputError("none of these rows has a time, and Liger's CSV holds nothing else")
        content, count = as_text("json" if chosen == "json" else "csv", records, []).encode(), len(records)
    if path:
        write_file(path, content)
        notice(f"Wrote {count:,} row(s) to {path}")
    else:
        sys.stdout.buffer.write(content)


@app.command("import")
def import_file(
    file: Annotated[str, typer.Argument(help="An export, or Liger's benchmark CSV.", show_default=False)],
    tag: options.NewTag = None,
    results: options.Results = "results",
    debug: options.Debug = False,
) -> None:
    """Add a file's rows to the store, but for those that it already has."""
    from kcli.results.importing import import_rows

    added, known, run_ids = import_rows(options.path(file, "FILE"), options.path(results), tag)
    notice(
        f"Imported {added:,} row(s)"
        + (f" as run {some_of(run_ids, 3)}" if added else "")
        + f"; {known:,} were already stored."
    )
