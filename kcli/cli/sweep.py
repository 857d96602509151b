"""`kcli sweep`."""

import contextlib
import dataclasses
import signal
from typing import Annotated

import typer

from kcli.cli import options
from kcli.cli.kernel_command import case_lists, cases_in_file, load_plugins, only_with
from kcli.cli.output import emit, notice, progress
from kcli.core.errors import InputError, match_name
from kcli.core.spelling import parse_int
from kcli.core.statuses import is_failure


def sweep(
    context: typer.Context,
    kernel_name: options.KernelName = None,
    everything: Annotated[
        bool,
        typer.Option("--all", help="Run the default sweep and the standard cases; without KERNEL, of all."),
    ] = False,
    grid: Annotated[
        str | None, typer.Option(metavar="NAME", help="A named grid: default, standard, or the kernel's own.")
    ] = None,
    sweep_mode: options.SweepMode = None,
    model: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME|FILE,...", help="By name, or a Hugging Face config.json."),
    ] = None,
    scale_dim: Annotated[
        str | None, typer.Option(metavar="T|B|BT", help="What token_length doubles: length, batch or both.")
    ] = None,
    bt: Annotated[
        str | None,
        typer.Option(metavar="N", help="Total tokens: of each model_config case (2048), or at most."),
    ] = None,
    provider: options.RacedProviders = None,
    mode: options.Modes = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Measure stored cases again.")] = False,
    timeout: Annotated[
        float,
        typer.Option(
            metavar="SECONDS",
            callback=options.positive_seconds,
            help="Without progress, before it is a hang.",
        ),
    ] = 300,
    sample_time: Annotated[
        float,
        typer.Option(
            metavar="SECONDS",
            callback=options.positive_seconds,
            help="For each provider, to get a steady median.",
        ),
    ] = 0.4,
    results: options.Results = "results",
    tag: options.NewTag = None,
    seed: options.Seed = 0,
    device_name: options.Device = "auto",
    output_format: options.Format = "table",
    debug: options.Debug = False,
    cases_file: options.Cases = None,
    timing: options.Timing = "eager",
    jobs_text: Annotated[
        str, typer.Option("--jobs", metavar="N|auto", help="On a GPU, first compile in so many processes.")
    ] = "1",
) -> int:
    """Check and time every provider on many cases.

    Alone, it runs the kernel's default sweep. Lists, such as --kv-len 256,1024, make a grid instead.
    Ctrl-C keeps what is done, and the same command resumes.
    """
    from kcli.benchmark.bench import Settings
    from kcli.core import machine
    from kcli.core.models import find_models, models_for
    from kcli.report.timings import timing_sections
    from kcli.results.store import RunWriter
    from kcli.sweep import ranks
    from kcli.sweep.plan import Request, plan
    from kcli.sweep.run import Sweep

    options.require_kernel_or_all(kernel_name, everything)
    rank = ranks.this_rank()
    device = machine.find_device(ranks.own_device(device_name, rank))
    in_graph, jobs = options.is_graph(timing, device), options.choose_jobs(jobs_text, device)
    plugins, any_broken = load_plugins(kernel_name, provider)
    if model or sweep_mode == "model_config":
        plugins = only_with("for_model", plugins)
    if sweep_mode or scale_dim or bt or (model and not grid):
        plugins = only_with("length_axis", plugins)
    provider_names, modes = options.choose_racers(provider, plugins), options.choose_modes(mode, plugins)
    request = Request(
        typed=case_lists(context),
        grid=grid,
        sweep_mode=sweep_mode,
        models=find_models(model or ()),
        scale_dim=None if scale_dim is None else match_name("--scale-dim", scale_dim, ("T", "B", "BT")),
        total_tokens=None if bt is None else _total_tokens(bt),
        listed=() if cases_file is None else cases_in_file(cases_file, plugins, {}, {}),
    )
    requests = [request]
    if everything and not (grid or sweep_mode or model or scale_dim or bt):
        requests = [dataclasses.replace(request, grid=name) for name in ("default", "standard")]
    work = []
    for plugin in plugins:
        models = models_for(plugin, request.models, notice) if len(plugins) > 1 else request.models
        if models or not request.models:
            own = (dataclasses.replace(r, models=models) for r in requests)
            work.append((plugin, [series for r in own for series in plan(plugin, r, device, notice)]))

    writer = RunWriter(options.path(results))
    settings = Settings(writer.run_id, device, seed, tag, provider_names, modes, sample_time, in_graph)
    run = Sweep(writer, settings, rank, timeout, jobs, overwrite, notice, progress)
    # Schedulers end a job with SIGTERM.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        any_broken |= run.run_all(work)
    except KeyboardInterrupt:
        notice(
            "Interrupted. The same command" + (", without --overwrite," if overwrite else "") + " resumes."
        )
        raise
    finally:  # what was measured before an error or Ctrl-C is shown, even if it cannot be stored
        signal.signal(signal.SIGTERM, previous)
        try:
            if writer.rows:
                notice(f"Stored {len(writer.rows):,} row(s) in {writer.finish()}")
        finally:
            emit(
                output_format,
                [vars(row) for row in run.rows],
                timing_sections(run.rows, output_format == "table"),
            )
    ranks.wait_for_the_others(rank)
    return int(any_broken or any(is_failure(row.status, row.role) for row in run.rows))


def _total_tokens(text: str) -> int:
    with contextlib.suppress(ValueError):
        if (total := parse_int(text.strip())) >= 1:
            return total
    raise InputError(f"--bt is {text!r}, but must be one positive whole number, such as 2048 or 2k")
