"""Compiling a call's launches for a GPU that is not there. It runs in a process of its own."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from kcli.core import launches, registry
from kcli.core.configs import devices
from kcli.core.errors import InputError
from kcli.core.providers import Failure, as_failure, load_providers
from kcli.correctness import calls
from kcli.correctness.autotuning import ConfigChoice
from kcli.correctness.compile_worker import compile_for, compiler_message
from kcli.profile.launches import Launch, resources
from kcli.profile.resources import Arch, dump, usage_of


def compiled_launches(
    source: registry.Source, params: Mapping[str, Any], name: str, mode: str, arch: Arch, folder: Path | None
) -> list[Launch]:
    """The provider gets tensors on the CPU. Of an autotuned kernel, the first config is taken."""
    compile_for(10 * arch.capability[0] + arch.capability[1])
    devices.stand_in = devices.StandIn(arch.capability, arch.sms)
    spec, cpu = registry.load(*source).spec, torch.device("cpu")
    provider = load_providers(spec, [name])[0]
    inputs = calls.draw_inputs(spec, spec.case(**params), cpu, 0)
    try:
        with (
            as_failure(cpu),
            launches.recorded(skip=True) as made,
            launches.ZeroedAllocations(),
            ConfigChoice(0).pinned(),
        ):
            provider.require_available(cpu)
            calls.one_pass(spec, provider, inputs, mode != "forward")
    except Failure as failure:
        raise InputError(f"{name} does not run on the CPU's tensors: {failure.reason}") from None
    if not made:
        raise InputError(f"{name} launches no Triton kernel, so there is nothing to compile")
    launches.compile_in_parallel(made)
    kernels = list(map(_compiled, made))
    if folder:
        dump(kernels, folder)
    distinct = {compiled.hash: compiled for compiled in kernels}
    usages = {key: usage_of(compiled) for key, compiled in distinct.items()}
    found = []
    for launch, compiled in zip(made, kernels, strict=True):
        usage = usages[compiled.hash]
        used: Any = resources(arch, usage.warps, usage.registers, usage.shared_bytes)
        found.append(Launch(launch.name, grid=launch.grid, spill_bytes=usage.spill_bytes, **used))
    return found


def _compiled(launch: launches.TritonLaunch) -> Any:
    try:
        return launch.compiled()
    except Exception as error:
        raise RuntimeError(f"{launch.name} does not compile: {compiler_message(error)}") from error
