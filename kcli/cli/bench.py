"""`kcli bench`."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kcli.cli import options
from kcli.cli.kernel_command import case_settings, cases_in_file, load_plugins, only_with, turn_on
from kcli.cli.output import emit, notice, progress
from kcli.core.errors import InputError

if TYPE_CHECKING:
    from kcli.benchmark.bench import Settings
    from kcli.core.registry import LoadedPlugin
    from kcli.results.store import RunWriter


def bench(
    context: typer.Context,
    kernel_name: options.KernelName = None,
    all_cases: Annotated[
        bool, typer.Option("--all", help="Run the kernel's standard cases; without KERNEL, every kernel's.")
    ] = False,
    provider: options.RacedProviders = None,
    mode: options.Modes = None,
    results: options.Results = "results",
    tag: options.NewTag = None,
    seed: options.Seed = 0,
    device_name: options.Device = "auto",
    output_format: options.Format = "table",
    debug: options.Debug = False,
    model: options.Model = None,
    cases_file: options.Cases = None,
    timing: options.Timing = "eager",
    against: Annotated[
        str | None, typer.Option(metavar="REF", help="Race the working tree against this git revision.")
    ] = None,
    threshold: Annotated[
        str | None, typer.Option(metavar="PERCENT", help="The smallest change that counts there; else 1%.")
    ] = None,
) -> int:
    """Check and time every provider on one case.

    `kcli bench KERNEL --help` shows the options that set the case.
    """
    from kcli.benchmark.bench import Settings, standard_cases
    from kcli.core import cases, machine
    from kcli.core.models import apply_model, find_model, models_for
    from kcli.core.statuses import is_failure
    from kcli.report.bench import bench_sections
    from kcli.results.store import RunWriter

    options.require_kernel_or_all(kernel_name, all_cases)
    if all_cases and cases_file is not None:
        raise InputError("--cases names its own cases, so it takes no --all")
    if against is None and threshold is not None:
        raise InputError("--threshold belongs to --against")
    if against is not None and (kernel_name is None or tag):
        raise InputError("--against needs a KERNEL. It stores no rows, so it takes no --tag")
    device = machine.select_device(device_name)
    plugins, any_broken = load_plugins(kernel_name, provider)
    plugins = plugins if model is None else only_with("for_model", plugins)
    provider_names, modes = options.choose_racers(provider, plugins), options.choose_modes(mode, plugins)
    given = case_settings(context)
    chosen = None if model is None else find_model(model)
    if chosen and len(plugins) > 1:
        plugins = [plugin for plugin in plugins if models_for(plugin, [chosen], notice)]
    work = []
    for plugin in plugins:
        from_model, labels = apply_model(plugin, chosen, given)
        labels["code"] = plugin.code  # read now, while the source is still what was imported
        if cases_file is not None:
            listed = cases_in_file(cases_file, plugins, given, from_model)
            labels = {"code": plugin.code}  # a row may change the model's sizes
        elif all_cases:
            listed = cases.with_settings(standard_cases(plugin, device), from_model | given)
        else:
            listed = [cases.make_case(plugin.spec.case, from_model | given)]
        work += [(plugin, case, labels) for case in listed]

    settings = Settings(
        "", device, seed, tag, provider_names, modes, in_graph=options.is_graph(timing, device)
    )
    if against is not None:
        from kcli.cli.against import bench_against

        settings = dataclasses.replace(
            settings, provider_names=[options.choose_one_provider(provider, plugins[0])]
        )
        percent = options.percentage(threshold or "1%")
        return bench_against(
            plugins[0], [case for _, case, _ in work], against, percent, settings, output_format
        )

    writer = RunWriter(options.path(results))
    try:
        refusals = _run(work, dataclasses.replace(settings, run_id=writer.run_id), writer)
    finally:  # what was measured before an error or Ctrl-C is shown, even if it cannot be stored
        if writer.rows:
            emit(output_format, [dataclasses.asdict(row) for row in writer.rows], bench_sections(writer.rows))
            notice(f"Stored {len(writer.rows)} row(s) in {writer.finish()}")
    if refusals:
        raise InputError("; ".join(refusals))
    return int(any_broken or any(is_failure(row.status, row.role) for row in writer.rows))


def _run(
    work: Sequence[tuple["LoadedPlugin", Any, dict[str, Any]]], settings: "Settings", writer: "RunWriter"
) -> list[str]:
    """Returns why cases were refused. One that is too large does not stop the others."""
    from kcli.benchmark.bench import bench_case, plan_races
    from kcli.core.machine import TooLarge

    race_counts = [len(plan_races(plugin, case, settings)) for plugin, case, _ in work]
    refusals, done = [], 0
    with (
        turn_on(settings.device),
        progress(sum(race_counts)) as show,
    ):

        def report(activity: str) -> None:
            show(done, activity)

        for (plugin, case, labels), end in zip(work, itertools.accumulate(race_counts), strict=True):
            try:
                for rows in bench_case(plugin, case, settings, report, labels):
                    writer.add(rows)
                    done += 1
            except TooLarge as error:
                refusals.append(str(error))
            done = end
    return refusals
