"""Checking whole lists of cases, in this process or several kernels at once."""

import contextlib
import dataclasses
import os
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kcli.core import cases, machine, processes, registry
from kcli.core.errors import InputError
from kcli.core.providers import DeviceLost
from kcli.correctness.compiling import Compiler
from kcli.correctness.precompiling import precompiling
from kcli.correctness.verify import Check, verify_case

Suites = Sequence[tuple[registry.LoadedPlugin, Sequence[Any]]]
Show = Callable[[int, str], None]
"""Told how many cases are done, and what runs now."""


class Request(NamedTuple):
    provider_names: Sequence[str]
    device: torch.device
    seed: int
    gradients: bool
    save_in: Path | None


def verify_in_turn(suites: Suites, request: Request, show: Show, jobs: int = 1) -> Iterator[Check]:
    """`jobs` such calls share the cores."""
    names, device, seed, gradients, save_in = request
    work = [(plugin, case) for plugin, suite in suites for case in suite]
    cores = max(len(os.sched_getaffinity(0)) // jobs, 1)
    with precompiling(suites, names, device, gradients), contextlib.closing(Compiler(cores)) as compiler:
        for done, (plugin, case) in enumerate(work):
            show(done, f"{plugin.name} {cases.summarise(case)}")
            yield from verify_case(plugin, case, names, device, seed, gradients, compiler, save_in)


def verify_at_once(suites: Suites, request: Request, jobs: int, show: Show) -> Iterator[Check]:
    """A case that lacks memory beside the other kernels is checked again once they are done."""
    reported, crowded = set(), []
    for plugin, suite, checks in _in_processes(suites, request, jobs, show):
        short = set()
        for check in checks:
            if _lacked_memory(check):
                short.add(repr(check.params))
            else:
                reported.add(_outcome(check))
                yield check
        # A check without parameters stands for its whole process.
        if again := [case for case in suite if short & {"{}", repr(dataclasses.asdict(case))}]:
            crowded.append((plugin, again))
    done = sum(len(suite) for _, suite in suites) - sum(len(again) for _, again in crowded)
    for _, _, checks in _in_processes(crowded, request, 1, show, done):
        yield from (check for check in checks if _outcome(check) not in reported)


def _lacked_memory(check: Check) -> bool:
    reason = check.reason or ""
    return check.status != "wrong" and (machine.TOO_LARGE in reason or machine.is_out_of_memory(reason))


def _outcome(check: Check) -> tuple[str | None, ...]:
    return check.kernel, check.stage, check.provider, repr(check.params), check.status


def _in_processes(
    suites: Suites, request: Request, jobs: int, show: Show, done: int = 0
) -> Iterator[tuple[registry.LoadedPlugin, Sequence[Any], list[Check]]]:
    """Each kernel has a process of its own, so one that crashes stops no other."""
    # The longest start first, so that none is left to run alone at the end.
    suites = sorted(suites, key=lambda pair: -len(pair[0].stages) * len(pair[1]))
    calls = [(plugin.source, list(map(dataclasses.asdict, suite)), request, jobs) for plugin, suite in suites]

    def on_wait(running: list[int]) -> None:
        show(done, ", ".join(suites[position][0].name for position in running))

    with contextlib.closing(processes.call_each(f"{__name__}:verify_suite", calls, jobs, on_wait)) as ended:
        for position, result in ended:
            plugin, suite = suites[position]
            if isinstance(result, InputError):
                raise result
            done += len(suite)
            yield plugin, suite, [_crash(plugin, result)] if isinstance(result, Exception) else result


def _crash(plugin: registry.LoadedPlugin, error: Exception) -> Check:
    tested, repeat = next(iter(plugin.spec.providers)), f"kcli verify {shlex.quote(plugin.source.kernel)}"
    return Check(
        plugin.name, None, tested, "kernel", "one of its cases", {}, "crashed", str(error), repeat=repeat
    )


def verify_suite(
    source: registry.Source, suite: Sequence[Mapping[str, Any]], request: Request, jobs: int
) -> list[Check]:
    machine.select_device(str(request.device))
    torch.set_num_threads(1)  # the other cores have kernels of their own
    plugin, checks = registry.load(*source), []
    own = [(plugin, [plugin.spec.case(**params) for params in suite])]
    with contextlib.suppress(DeviceLost):  # the last check says so
        for check in verify_in_turn(own, request, lambda done, activity: None, jobs):
            checks.append(check)
    return checks
