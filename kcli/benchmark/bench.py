"""Benchmarking one case of a kernel, in each stage and mode."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from kcli.benchmark import ceiling, environment, nvml
from kcli.benchmark.clocks import Clock, CpuClock, CudaClock, eager_clock
from kcli.benchmark.graphs import GraphClock
from kcli.benchmark.race import Race, Report
from kcli.benchmark.rows import Ceilings, make_rows
from kcli.benchmark.sampling import until_steady
from kcli.core import cases, machine
from kcli.core.fingerprint import input_files
from kcli.core.providers import DeviceLost, forget_compiled, load_providers
from kcli.core.registry import LoadedPlugin
from kcli.correctness.calls import modes_of
from kcli.correctness.verify import repeat_command
from kcli.results.schema import Row


@dataclasses.dataclass(frozen=True)
class Settings:
    """What a run's cases share. No providers, or no modes, means all of them."""

    run_id: str
    device: torch.device
    seed: int = 0
    tag: str | None = None
    provider_names: Sequence[str] = ()
    modes: Sequence[str] = ()
    sample_seconds: float | None = None
    in_graph: bool = False


def clock_for(settings: Settings) -> Clock:
    return GraphClock(settings.device) if settings.in_graph else eager_clock(settings.device)


def method_for(settings: Settings) -> str:
    if settings.in_graph:
        return GraphClock.method
    return CudaClock.method if settings.device.type == "cuda" else CpuClock.method


def standard_cases(plugin: LoadedPlugin, device: torch.device) -> Sequence[Any]:
    spec = plugin.spec
    if device.type == "cuda":
        return spec.bench_cases or [spec.case()]
    return spec.cpu_bench_cases or spec.verify_cases[:1]


def plan_races(plugin: LoadedPlugin, case: Any, settings: Settings) -> list[tuple[str | None, Race]]:
    races = []
    for stage_name, stage in plugin.stages.items():
        providers = load_providers(stage, settings.provider_names)
        for mode in modes_of(stage):
            if providers and (not settings.modes or mode in settings.modes):
                races.append((stage_name, Race(stage, case, mode, providers, settings.device)))
    return races


def _prefixed(report: Report, *words: str | None) -> Report:
    return lambda activity: report(f"{' '.join(filter(None, words))}: {activity}")


def bench_case(
    plugin: LoadedPlugin,
    case: Any,
    settings: Settings,
    report: Report,
    labels: Mapping[str, Any] | None = None,
) -> Iterator[list[Row]]:
    """Yields each race's rows as soon as they exist. `labels` go into their `extra`."""
    races = plan_races(plugin, case, settings)
    forget_compiled([state.provider for _, race in races for state in race.states])
    while races:
        stage_name, race = races.pop(0)  # a finished race must let go of its tensors
        lost = None
        try:
            run_race(plugin, race, settings, _prefixed(report, plugin.name, stage_name, race.mode))
        except DeviceLost as error:
            lost = error
        yield race_rows(plugin, stage_name, race, settings, labels or {})
        if lost:
            raise lost


def measure_ceilings(device: torch.device) -> Ceilings:
    return Ceilings(ceiling.bytes_per_second(device), ceiling.flops_per_second(device))


def guarded(plugin: LoadedPlugin, race: Race) -> AbstractContextManager[None]:
    label = f"{plugin.name} ({cases.summarise(race.case)})"
    return machine.memory_guard(race.device, label, race.stage, race.case, race.backward)


def run_race(plugin: LoadedPlugin, race: Race, settings: Settings, report: Report) -> None:
    with guarded(plugin, race):
        report("measuring the device's ceilings")
        measure_ceilings(race.device)  # which are cached: after the race, the GPU may take no more work
        clock = clock_for(settings)
        race.run(clock, settings.seed, report, until_steady(clock, settings.sample_seconds))


def race_rows(
    plugin: LoadedPlugin, stage_name: str | None, race: Race, settings: Settings, labels: Mapping[str, Any]
) -> list[Row]:
    device, case = race.device, race.case
    blank = functools.partial(
        Row,
        run_id=settings.run_id,
        tag=settings.tag,
        kernel=plugin.name,
        stage=stage_name,
        mode=race.mode,
        params=dataclasses.asdict(case),
        seed=settings.seed,
        timing_method=method_for(settings),
        device=environment.device_name(device),
        driver=nvml.driver_version(device),
        git_commit=environment.git_commit(type(case)),
    )
    repeat = functools.partial(repeat_command, plugin, case, backward=race.backward)
    rows = make_rows(race, blank, measure_ceilings(device), repeat)
    # With the defaults, a reader without the plugin can complete older rows that lack a field.
    defaults = dataclasses.asdict(type(case)())
    files = input_files(dataclasses.asdict(case))
    tuned = plugin.tuned(device)
    for row in rows:
        row.extra |= {
            "code": plugin.code,
            "card": environment.card_id(device),
            "defaults": defaults,
            **labels,
        }
        if files:
            row.extra["input_files"] = files
        if tuned:
            row.extra["tuned"] = tuned
    return rows
