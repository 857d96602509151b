"""`kcli bench`."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kcli.cli import options
from kcli.cli.kernel_command import case_settings, load_kernels
from kcli.cli.output import emit, notice, progress
from kcli.errors import InputError

if TYPE_CHECKING:
    from kcli.benchmark.bench import Settings
    from kcli.registry import Kernel
    from kcli.results.store import RunWriter


def bench(
    context: typer.Context,
    kernel_name: Annotated[
        str | None, typer.Argument(metavar="KERNEL", help="One that `kcli list` shows.", show_default=False)
    ] = None,
    all_cases: Annotated[
        bool, typer.Option("--all", help="Run the kernel's standard cases; without KERNEL, every kernel's.")
    ] = False,
    provider: Annotated[
        list[str] | None, typer.Option(metavar="NAME,...", help="Only these providers.")
    ] = None,
    mode: Annotated[
        list[str] | None, typer.Option(metavar="forward|backward|full", help="Only these modes.")
    ] = None,
    results: Annotated[
        str, typer.Option(metavar="DIR", envvar="KCLI_RESULTS", help="Where rows are stored.")
    ] = "results",
    tag: Annotated[str | None, typer.Option(metavar="TEXT", help="A label stored with each row.")] = None,
    seed: options.Seed = 0,
    device_name: options.Device = "auto",
    output_format: options.Format = "table",
    debug: options.Debug = False,
) -> int:
    """Check and time every provider on one case.

    `kcli bench KERNEL --help` shows the options that set the case.
    """
    from kcli import cases, machine, registry
    from kcli.benchmark.bench import Settings, standard_cases
    from kcli.cli.sections import bench_sections
    from kcli.contenders import is_failure
    from kcli.results.store import RunWriter

    if kernel_name is None and not all_cases:
        raise InputError(f"name a kernel ({', '.join(registry.installed())}), or pass --all")
    if tag and tag.encode(errors="replace").decode() != tag:
        raise InputError(f"--tag is {tag!r}, which is not valid UTF-8")
    if not results.strip():
        raise InputError("--results is empty, but must name a folder")
    device = machine.select_device(device_name)
    kernels, any_broken = load_kernels(kernel_name)
    providers, modes = options.choose_providers(provider, kernels), options.choose_modes(mode, kernels)
    given = case_settings(context)
    if all_cases:
        work = [(k, case) for k in kernels for case in cases.with_settings(standard_cases(k, device), given)]
    else:
        work = [(kernels[0], cases.make_case(kernels[0].plugin.case, given))]

    writer = RunWriter(Path(results))
    try:
        refusals = _run(work, Settings(writer.run_id, device, seed, tag or None, providers, modes), writer)
    finally:  # what was measured before an error or Ctrl-C is shown, even if it cannot be stored
        if writer.rows:
            emit(output_format, [dataclasses.asdict(row) for row in writer.rows], bench_sections(writer.rows))
            notice(f"Stored {len(writer.rows)} row(s) in {writer.finish()}")
    if refusals:
        raise InputError("; ".join(refusals))
    return int(any_broken or any(is_failure(row.status, row.role) for row in writer.rows))


def _run(work: Sequence[tuple["Kernel", Any]], settings: "Settings", writer: "RunWriter") -> list[str]:
    """Returns why cases were refused. One that is too large does not stop the others."""
    from kcli.benchmark.bench import bench_case, plan_races
    from kcli.machine import TooLarge

    race_counts = [len(plan_races(kernel, case, settings)) for kernel, case in work]
    refusals, done = [], 0
    with progress(sum(race_counts)) as show:

        def report(activity: str) -> None:
            show(done, activity)

        for (kernel, case), end in zip(work, itertools.accumulate(race_counts), strict=True):
            try:
                for rows in bench_case(kernel, case, settings, report):
                    writer.add(rows)
                    done += 1
            except TooLarge as error:
                refusals.append(str(error))
            done = end
    return refusals
