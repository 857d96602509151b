"""`kcli profile`."""

import dataclasses
import functools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kcli.cli import options
from kcli.cli.kernel_command import load_plugins, one_case, turn_on
from kcli.cli.output import emit, notice, progress
from kcli.core.errors import InputError
from kcli.core.files import file_name, make_folder

if TYPE_CHECKING:
    from kcli.benchmark.bench import Settings
    from kcli.core.registry import LoadedPlugin


def profile(
    context: typer.Context,
    kernel_name: options.RequiredKernel,
    provider: Annotated[
        str | None, typer.Option(metavar="NAME|FILE.py", help="Profile this, not the kernel under test.")
    ] = None,
    mode: options.OneMode = None,
    model: options.Model = None,
    trace: Annotated[str | None, typer.Option(metavar="FILE", help="Write a trace for Perfetto.")] = None,
    ncu: Annotated[bool, typer.Option("--ncu", help="Run Nsight Compute on the call's launches.")] = False,
    dump: Annotated[
        str | None, typer.Option(metavar="DIR", help="Write each kernel's IR and assembly.")
    ] = None,
    arch: Annotated[
        str | None, typer.Option(metavar="sm_NN", help="Only compile, for such a GPU. Without a GPU, sm_90.")
    ] = None,
    results: Annotated[
        str, typer.Option(metavar="DIR", envvar="KCLI_RESULTS", help="Its profiles/ gets ncu's report.")
    ] = "results",
    seed: options.Seed = 0,
    device_name: options.Device = "auto",
    output_format: options.Format = "table",
    debug: options.Debug = False,
) -> int:
    """Show the launches in one call, and what bounds it."""
    from kcli.benchmark.bench import Settings
    from kcli.core import machine

    device = machine.select_device(device_name)
    typed = [provider] if provider else None
    (plugin,), _ = load_plugins(kernel_name, typed)
    name, one_mode = options.choose_one_provider(typed, plugin), options.choose_one_mode(mode, plugin)
    if name not in plugin.spec.providers:
        raise InputError(f"{name} belongs to one of {plugin.name}'s stages, and only the whole is profiled")
    case, settings = one_case(context, plugin, model), Settings("", device, seed, None, [name], [one_mode])
    folder = None if dump is None else options.path(dump, "--dump")
    if arch or device.type != "cuda":
        if trace or ncu:
            raise InputError(f"{'--trace' if trace else '--ncu'} needs a GPU, and cannot go with --arch")
        code = _compile(plugin, case, settings, arch or "sm_90", folder, output_format)
    else:
        stem = file_name(plugin.name, name, one_mode)
        report = options.path(results) / "profiles" / f"{stem}.ncu-rep" if ncu else None
        file = None if trace is None else options.path(trace, "--trace")
        for place in filter(None, (folder, file and file.parent, report and report.parent)):
            make_folder(place)
        code = _run(plugin, case, settings, file, folder, report, output_format)
    if folder and any(folder.glob("*.ptx")):
        notice(f"Wrote the Triton kernels' IR and assembly into {folder}")
    return code


def _compile(
    plugin: "LoadedPlugin",
    case: Any,
    settings: "Settings",
    typed_arch: str,
    dump: Path | None,
    output_format: str,
) -> int:
    from kcli.core import processes
    from kcli.profile.resources import ARCHS, arch_name
    from kcli.report.cells import heading
    from kcli.report.profile import compiled_section

    arch, params, (name,), (mode,) = (
        arch_name(typed_arch),
        dataclasses.asdict(case),
        settings.provider_names,
        settings.modes,
    )
    if mode == "backward":
        raise InputError("--mode backward needs a GPU; full compiles both passes")
    launches = processes.call(
        "kcli.profile.offline:compiled_launches",
        plugin.source,
        params,
        name,
        mode,
        ARCHS[arch],
        dump,
        compiles=True,
    )
    title = f"{plugin.name} {mode}, provider {name}, compiled for {arch}"
    section = compiled_section(title, heading(params, dataclasses.asdict(type(case)())), launches, arch)
    emit(output_format, list(map(dataclasses.asdict, launches)), [section])
    return int(not all(launch.ctas_per_sm for launch in launches))


def _run(
    plugin: "LoadedPlugin",
    case: Any,
    settings: "Settings",
    trace: Path | None,
    dump: Path | None,
    report: Path | None,
    output_format: str,
) -> int:
    from kcli.core.statuses import FAULTS
    from kcli.profile import ncu
    from kcli.profile.run import profile_case
    from kcli.report.profile import ncu_section, profile_section

    if report:
        ncu.require_ncu()
    with turn_on(settings.device):
        with progress(1) as show:
            found = profile_case(plugin, case, settings, trace, dump, functools.partial(show, 0))
        row = found.row
        if row.status != "ok":
            notice(f"error: {row.provider} is not profiled ({row.status}): {row.reason}")
            return 1 if row.status in FAULTS else 2
        records, sections = list(map(dataclasses.asdict, found.launches)), [profile_section(found)]
        try:
            if report:
                call = plugin.source, row.params, row.provider, row.extra.get("path"), row.mode
                kernels = ncu.run_ncu(report, *call, str(settings.device), settings.seed)
                sections.append(ncu_section(kernels))
                counted = iter(kernels)
                for record in records:
                    own = next(counted, {}) if record["grid"] else {}
                    record |= {name: own.get(name) for name in ncu.METRICS}
                notice(f"Wrote {report}, which ncu-ui opens")
        finally:
            emit(output_format, [record | {"call_us": row.median_us} for record in records], sections)
    if output_format in ("json", "csv"):
        notice(found.bound)
    if trace:
        notice(f"Wrote {trace}, which Perfetto opens")
    return 0
