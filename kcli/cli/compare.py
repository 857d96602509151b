"""`kcli compare`."""

import json
from typing import Annotated

import typer

from kcli.cli import options
from kcli.cli.output import emit, notice
from kcli.core.errors import InputError

_Side = Annotated[str, typer.Argument(help="A tag, a run, or a results folder or file.", show_default=False)]


def compare(
    before: _Side,
    after: _Side,
    threshold: Annotated[
        str, typer.Option(metavar="PERCENT", help="The smallest change that counts.")
    ] = "3%",
    partial: Annotated[
        bool, typer.Option("--partial", help="Pass though some cases were not compared.")
    ] = False,
    kernel: options.StoredKernels = None,
    provider: Annotated[
        list[str] | None, typer.Option(metavar="NAME,...", help="Judge these, not the kernel under test.")
    ] = None,
    mode: options.Modes = None,
    device: options.StoredDevice = None,
    results: options.Results = "results",
    output_format: options.Format = "table",
    debug: options.Debug = False,
) -> int:
    """Say what got faster or slower, and exit with 1 on a regression.

    --format markdown prints it for a pull request.
    """
    from kcli.report.comparison import comparison_sections, headline
    from kcli.results import compare as judging
    from kcli.results.selection import find_runs, narrow_all

    percent = options.percentage(threshold)
    old, new = (
        narrow_all(rows, kernel=kernel, device=device, mode=mode, provider=provider)
        for rows in find_runs(options.path(results), [before, after])
    )
    found = judging.compare(old, new, percent / 100, judge_all=bool(provider))
    if output_format in ("json", "csv"):
        records = found.pairs.rename({"case": "params"}).to_dicts()
        parsed = {text: json.loads(text) for text in found.pairs["case"].unique()}
        emit(output_format, [record | {"params": parsed[record["params"]]} for record in records], [])
        notice(headline(found))
    else:
        emit(output_format, [], comparison_sections(f"{before} → {after}", found, percent))
    if found.count(*judging.REGRESSIONS):
        return 1
    if found.is_partial and not (partial and found.count(*judging.COMPARED)):
        raise InputError("a regression may hide in what was not compared: measure that, or pass --partial")
    return 0
