"""`kcli tune`."""

import dataclasses
import functools
from typing import Annotated

import typer

from kcli.cli import options
from kcli.cli.kernel_command import load_plugins, one_case
from kcli.cli.output import emit, notice, progress
from kcli.core.errors import InputError


def tune(
    context: typer.Context,
    kernel_name: options.RequiredKernel,
    mode: options.OneMode = None,
    model: options.Model = None,
    start: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FIELD=VALUE,...", help="Search from here, not from the heuristic or a stored winner."
        ),
    ] = None,
    seconds: Annotated[
        float,
        typer.Option("--time", metavar="SECONDS", callback=options.positive_seconds, help="For the search."),
    ] = 120,
    timing: options.Timing = "eager",
    seed: options.Seed = 0,
    device_name: options.Device = "auto",
    output_format: options.Format = "table",
    debug: options.Debug = False,
) -> int:
    """Find and store the fastest config for one case on this GPU.

    The kernel then takes it for calls like this one.
    """
    from kcli.benchmark.bench import Settings
    from kcli.core import machine
    from kcli.report.cells import heading
    from kcli.report.tuning import tuning_records, tuning_section
    from kcli.tune.run import tune_case

    device = machine.find_device(device_name)
    (plugin,), _ = load_plugins(kernel_name)
    if not plugin.spec.space:
        raise InputError(f"{plugin.name}'s plugin has no space, so there is nothing to tune")
    if device.type != "cuda" and plugin.providers()[0].spec.triton:
        raise InputError(f"tuning {plugin.name} needs a GPU")
    case, one_mode = one_case(context, plugin, model), options.choose_one_mode(mode, plugin)
    settings = Settings("", device, seed, in_graph=options.is_graph(timing, device))
    with progress(1) as show:
        tuning = tune_case(
            plugin, case, one_mode, settings, start or (), seconds, functools.partial(show, 0), notice
        )
    subtitle = heading(dataclasses.asdict(case), dataclasses.asdict(type(case)()))
    section = tuning_section(f"{plugin.name} {one_mode}, tuned on {tuning.device}", subtitle, tuning)
    emit(output_format, tuning_records(tuning), [section])
    return int(tuning.finalists[0].outcome.status != "ok")
