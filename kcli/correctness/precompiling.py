"""Compiling a suite's kernels on all cores, while `verify` works through it.

A helper process finds the launches by calling the provider without them. Its host code thus meets garbage,
which must not reach the process that judges it. All that the two share is Triton's cache.
"""

import dataclasses
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch

from kcli.core import launches, machine, processes, registry
from kcli.core.providers import load_providers
from kcli.correctness import calls

_MEMORY_SHARE = 1 / 64  # of what is free. A larger case is left out, so that the checks keep their room


def precompiling(
    suites: Sequence[tuple[registry.LoadedPlugin, Sequence[Any]]],
    provider_names: Sequence[str],
    device: torch.device,
    gradients: bool,
) -> AbstractContextManager[object]:
    work = [
        (plugin.source, list(map(dataclasses.asdict, suite)))
        for plugin, suite in suites
        if any(provider.spec.triton for provider in plugin.providers(provider_names))
    ]
    if machine.interpreting() or not work:
        return nullcontext()
    quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
    return processes.calling(
        f"{__name__}:compile_suites", work, provider_names, str(device), gradients, **quiet
    )


def compile_suites(
    work: Sequence[tuple[registry.Source, Sequence[Mapping[str, Any]]]],
    provider_names: Sequence[str],
    device_name: str,
    gradients: bool,
) -> None:
    device = machine.select_device(device_name)
    for source, suite in work:
        plugin = registry.load(*source)
        with launches.recorded(skip=True) as found:
            for params in suite:
                for stage in plugin.stages.values():
                    with suppress(Exception):  # it is for the check to report
                        _call(stage, plugin.spec.case(**params), provider_names, device, gradients)
        with suppress(RuntimeError):
            torch.cuda.empty_cache()
        launches.compile_in_parallel(found)


def _call(stage: Any, case: Any, names: Sequence[str], device: torch.device, gradients: bool) -> None:
    providers = [p for p in load_providers(stage, names or list(stage.providers)[:1]) if p.spec.triton]
    if not providers or (
        stage.bytes_moved and stage.bytes_moved(case) > _MEMORY_SHARE * machine.free_memory(device)
    ):
        return
    inputs = calls.draw_inputs(stage, case, device, 0)
    for provider in providers:
        calls.one_pass(stage, provider, inputs, gradients and bool(stage.gradients), as_checked=True)
