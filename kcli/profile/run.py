"""Profiling one provider on one case, on a GPU."""

import collections
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kcli.benchmark.bench import Settings, clock_for, race_rows, run_race
from kcli.benchmark.race import Race, Report
from kcli.core import launches
from kcli.core.files import write_file
from kcli.core.providers import load_providers
from kcli.core.registry import LoadedPlugin
from kcli.profile import resources, tracing
from kcli.profile.launches import Launch, bound
from kcli.results.schema import Row


class Profile(NamedTuple):
    row: Row
    """As `bench` would store it. Unless its status is ok, there is nothing more."""
    launches: Sequence[Launch] = ()
    bound: str = ""


def profile_case(
    plugin: LoadedPlugin, case: Any, settings: Settings, trace: Path | None, dump: Path | None, report: Report
) -> Profile:
    """Of the settings' one provider and mode. Of several paths, the fastest is taken."""
    race = Race(
        plugin.spec,
        case,
        settings.modes[0],
        load_providers(plugin.spec, settings.provider_names),
        settings.device,
    )
    run_race(plugin, race, settings, report)
    (row,) = race_rows(plugin, None, race, settings, {})
    if not row.median_us:
        return Profile(row)
    sampler = next(state.sampler for state in race.states if state.provider.path == row.extra.get("path"))
    assert sampler
    report("profiling")
    recording, count = tracing.record_trace(sampler, clock_for(settings))
    call = sampler.workload.call(0)
    with launches.recorded() as made:
        call()
    kernels = [launch.compiled() for launch in made]
    if trace:
        write_file(trace, recording)
    if dump:
        resources.dump(kernels, dump)
    found = _with_spills(tracing.launches_in(recording, count, resources.arch_of(settings.device)), kernels)
    ceilings = row.extra["ceilings"]
    memory = row.gb_per_s and row.gb_per_s * 1e9 / ceilings["bytes_per_second"]
    tensor_cores = row.tflop_per_s and row.tflop_per_s * 1e12 / ceilings["flops_per_second"]
    return Profile(row, found, bound(found, row.median_us, row.host_us or 0, memory, tensor_cores))


def _with_spills(found: Sequence[Launch], kernels: Sequence[Any]) -> list[Launch]:
    """The profiler does not tell them. Triton does, of its own kernels, in words of 4 bytes."""
    spills = collections.defaultdict(list)
    for compiled in kernels:
        spills[compiled.name].append(4 * compiled.n_spills)
    return [
        dataclasses.replace(launch, spill_bytes=spills[launch.name].pop(0)) if spills[launch.name] else launch
        for launch in found
    ]
