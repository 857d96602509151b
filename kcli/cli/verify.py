"""`kcli verify`."""

import dataclasses
from typing import TYPE_CHECKING, Annotated

import typer

from kcli.cli import options
from kcli.cli.kernel_command import case_settings, cases_in_file, load_plugins
from kcli.cli.output import emit, notice, progress
from kcli.core.errors import InputError
from kcli.core.files import make_folder

if TYPE_CHECKING:
    import torch

    from kcli.correctness.suites import Request, Suites


def verify(
    context: typer.Context,
    kernel_name: options.KernelName = None,
    full: Annotated[bool, typer.Option("--full", help="Add the kernel's long list of cases.")] = False,
    quick: Annotated[bool, typer.Option("--quick", help="Check each case in only one dtype.")] = False,
    audit: Annotated[
        bool, typer.Option("--audit", help="Test the check itself, with wrong kernels.")
    ] = False,
    provider: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME|FILE.py,...", help="Check these, not the kernel under test."),
    ] = None,
    mode: Annotated[
        list[str] | None, typer.Option(metavar="forward|full", help="forward leaves out the gradients.")
    ] = None,
    cases_file: options.Cases = None,
    save: Annotated[
        str | None, typer.Option(metavar="DIR", help="Keep each failing case's tensors there.")
    ] = None,
    jobs_text: Annotated[
        str, typer.Option("--jobs", metavar="N|auto", help="Check so many kernels at once.")
    ] = "1",
    seed: options.Seed = 0,
    device_name: options.Device = "auto",
    output_format: options.Format = "table",
    debug: options.Debug = False,
) -> int:
    """Check a kernel, or all of them, against its float64 reference.

    A kernel's own options (see `kcli verify KERNEL --help`) set that field in each of its cases.
    """
    from kcli.core import cases, machine
    from kcli.correctness.suites import Request

    device = machine.select_device(device_name)
    plugins, any_broken = load_plugins(kernel_name, provider)
    provider_names, modes = options.choose_providers(provider, plugins), options.choose_modes(mode, plugins)
    jobs = options.choose_jobs(jobs_text, device)
    if audit and (provider_names or modes or save is not None):
        raise InputError("--audit runs its own wrong kernels, so it takes no --provider, --mode or --save")
    if audit and jobs_text != "1":
        raise InputError("--audit runs in one process, so it takes no --jobs")
    if full and cases_file is not None:
        raise InputError("--cases names its own cases, so it takes no --full")
    suites, given = [], case_settings(context)
    for plugin in plugins:
        if cases_file is None:
            listed = [*plugin.spec.verify_cases, *(plugin.spec.full_cases if full else ())]
            suites.append((plugin, cases.with_settings(listed, given)))
        else:
            suites.append((plugin, cases_in_file(cases_file, plugins, given, {})))
    if quick:
        suites = [(plugin, cases.in_one_dtype(suite)) for plugin, suite in suites]
    if folder := None if save is None else options.path(save, "--save"):
        make_folder(folder)

    if audit:
        failed = _audit(suites, device, seed, output_format)
    else:
        request = Request(provider_names, device, seed, set(modes) != {"forward"}, folder)
        failed = _verify(suites, request, min(jobs, len(suites)), output_format)
    return int(failed or any_broken)


def _verify(suites: "Suites", request: "Request", jobs: int, output_format: str) -> bool:
    from kcli.core import machine
    from kcli.core.compat import check_interpreter
    from kcli.core.statuses import is_failure
    from kcli.correctness.suites import verify_at_once, verify_in_turn
    from kcli.correctness.verify import Check
    from kcli.report.checks import check_sections

    if machine.interpreting():
        check_interpreter()
        notice("Running in Triton's interpreter, and compiling for sm_90. Large and bf16 cases need a GPU.")
    checks: list[Check] = []
    try:
        with progress(sum(len(suite) for _, suite in suites)) as show:
            found = (
                verify_at_once(suites, request, jobs, show)
                if jobs > 1
                else verify_in_turn(suites, request, show)
            )
            for check in found:
                checks.append(check)
    finally:  # what was found before an error or Ctrl-C is still shown
        names = [plugin.name for plugin, _ in suites]
        checks.sort(key=lambda check: names.index(check.kernel))
        # Here a peer was asked for by name, so its crash counts as the kernel's would.
        failed = any(is_failure(check.status, "kernel") for check in checks)
        any_ran = failed or any(check.status == "ok" for check in checks)
        if any_ran:
            emit(output_format, [dataclasses.asdict(check) for check in checks], check_sections(checks))
    if not any_ran:
        raise InputError(f"nothing was checked: {checks[0].reason if checks else 'no provider to check'}")
    crowded = [check.reason for check in checks if machine.CROWDED in (check.reason or "")]
    if crowded and not failed:
        raise InputError(f"{len(crowded)} check(s) were left out, since the GPU is in use: {crowded[0]}")
    return failed


def _audit(suites: "Suites", device: "torch.device", seed: int, output_format: str) -> bool:
    from kcli.correctness.audit import Finding, audit_cases, by_dtype
    from kcli.report.checks import audit_sections

    work = [(plugin, *group) for plugin, suite in suites for group in by_dtype(suite).items()]
    findings: list[Finding] = []
    with progress(len(work)) as show:
        for done, (plugin, dtype, group) in enumerate(work):
            show(done, f"auditing {plugin.name} {dtype or ''}")
            findings += audit_cases(plugin, group, device, seed)
    if all(finding.status == "skipped" for finding in findings):
        raise InputError(
            f"nothing was audited: {findings[0].reason if findings else 'no kernel is installed'}"
        )
    emit(output_format, [dataclasses.asdict(finding) for finding in findings], audit_sections(findings))
    return any(finding.status in ("missed", "refused") for finding in findings)
