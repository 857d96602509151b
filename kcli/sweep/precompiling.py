"""Compiling for all of a sweep's cases at once, before any is timed.

Helper processes call each provider once on each case. That fills the caches of Triton, Inductor and the
peers, which are all that they share with the workers. Whatever fails here is left for a worker to report.
"""

import contextlib
import dataclasses
import functools
import random
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kcli.benchmark.bench import Settings, plan_races
from kcli.core import launches, machine, processes, registry
from kcli.core.compat import forget_autotuning
from kcli.core.providers import forget_compiled, load_providers
from kcli.correctness import calls

_MEMORY_SHARE = 1 / 32  # of the GPU's. A larger case is left out, so that the other helpers keep their room
_load = functools.cache(registry.load)


class Call(NamedTuple):
    source: registry.Source
    params: Mapping[str, Any]
    stage: str | None
    provider: str  # its label
    backward: bool
    uses_inductor: bool


def calls_of(plugin: registry.LoadedPlugin, case: Any, settings: Settings) -> Iterator[Call]:
    """Of the providers that may compile something."""
    room = _MEMORY_SHARE * torch.cuda.get_device_properties(settings.device).total_memory
    for stage, race in dict(plan_races(plugin, case, settings)).items():  # each in its heaviest mode
        if race.stage.bytes_moved and race.stage.bytes_moved(case) > room:
            continue
        race.drop_unavailable()
        for provider in (state.provider for state in race.running):
            if provider.spec.triton or provider.spec.compile or provider.spec.requires:
                params, uses_inductor = dataclasses.asdict(case), provider.spec.compile
                yield Call(plugin.source, params, stage, provider.label, race.backward, uses_inductor)


def precompile(
    work: Sequence[Call], device: torch.device, jobs: int, timeout: float, show: Callable[[int, str], None]
) -> None:
    shuffled = list(enumerate(work))
    random.Random(0).shuffle(shuffled)  # neighbours would wait for the same library's build
    # Inductor is slowest, so it goes first. It has helpers of its own, since it switches a process's ptxas.
    lists = [[(n, call) for n, call in shuffled if call.uses_inductor == own] for own in (True, False)]
    quiet: dict[str, Any] = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(TimeoutError):
        last_done, deadline = 0, time.monotonic() + timeout

        def on_wait(running: list[int]) -> None:
            nonlocal last_done, deadline
            if (done := len(list(Path(folder).glob("*.done")))) > last_done:
                last_done, deadline = done, time.monotonic() + timeout
            if time.monotonic() > deadline:
                raise TimeoutError
            show(done, f"compiling in {len(running)} process(es)")

        helpers = [(listed, str(device), folder) for listed in lists for _ in listed[:jobs]]
        list(processes.call_each(f"{__name__}:make_calls", helpers, jobs, on_wait, **quiet))


def make_calls(work: Sequence[tuple[int, Call]], device_name: str, folder: str) -> None:
    """Those for which this helper is the first to make a file."""
    device = machine.select_device(device_name)
    launches.settle_cache()
    forget_autotuning()
    for position, call in work:
        try:
            (claim := Path(folder, str(position))).touch(exist_ok=False)
        except FileExistsError:
            continue
        with contextlib.suppress(Exception):
            _make(call, device)
        claim.with_suffix(".done").touch()
        torch.cuda.synchronize(device)  # raises if the GPU takes no more work
        torch.cuda.empty_cache()


def _make(call: Call, device: torch.device) -> None:
    plugin = _load(call.source.kernel, tuple(call.source.provider_files))
    stage = plugin.stages[call.stage]
    (provider,) = (provider for provider in load_providers(stage) if provider.label == call.provider)
    forget_compiled([provider])
    inputs = calls.draw_inputs(stage, plugin.spec.case(**call.params), device, 0)
    calls.one_pass(stage, provider, inputs, call.backward, as_checked=True)
