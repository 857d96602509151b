"""Checking a kernel's providers over its cases."""

import dataclasses
import itertools
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from kcli.api import Stage
from kcli.core import cases, interpreter, machine
from kcli.core.providers import (
    DeviceLost,
    Failure,
    LoadedProvider,
    as_failure,
    forget_compiled,
    load_providers,
    without_interpreter,
)
from kcli.core.registry import LoadedPlugin
from kcli.core.statuses import FAULTS
from kcli.correctness.autotuning import ConfigChoice
from kcli.correctness.compiling import Compiler
from kcli.correctness.saving import save_failure
from kcli.correctness.tensors import tensors_in
from kcli.correctness.trial import Trial, Verdict

SMALL_CASE_BYTES = 4 << 20


@dataclasses.dataclass(frozen=True)
class Check:
    """The outcome for one case and provider."""

    kernel: str
    stage: str | None
    provider: str
    role: str
    case: str
    params: dict[str, Any]
    status: str = "ok"
    reason: str | None = None
    margin: float | None = None
    max_error: float | None = None
    checked_part: str | None = None
    figures: dict[str, float] = dataclasses.field(default_factory=dict)
    repeat: str = ""
    saved: str | None = None
    """The file with its tensors."""


def is_small(stage: Stage[Any], case: Any) -> bool:
    """Whether the interpreter runs this case in seconds."""
    return stage.bytes_moved is None or stage.bytes_moved(case) <= SMALL_CASE_BYTES


@contextmanager
def interpreter_limits(
    provider: LoadedProvider, trial: Trial, compiler: Compiler | None = None
) -> Iterator[None]:
    if not machine.interpreting():
        yield
    elif any(tensor.dtype == torch.bfloat16 for tensor in tensors_in(trial.answers.inputs).values()):
        with without_interpreter(provider, "left for a GPU: the interpreter gets bf16 wrong"):
            yield
    else:
        with interpreter.strict(compiler.submit if compiler else None):
            yield


def _check_each_config(
    trial: Trial, provider: LoadedProvider, device: torch.device, compiler: Compiler
) -> tuple[Verdict, str | None]:
    """The tightest verdict, and why a launch was not compiled, if one was not."""
    verdicts, unsent = [], None
    for choice in map(ConfigChoice, itertools.count()):
        compiler.listen()
        try:
            with as_failure(device), choice.pinned(), interpreter_limits(provider, trial, compiler):
                verdicts.append(trial.check(provider, after_first_run=compiler.stop_listening))
            for refusal in compiler.refusals():
                if refusal.kind == "unsent":
                    unsent = f"not compiled: {refusal.reason}"
                elif refusal.kind == "refused" or not choice.configs:
                    raise Failure("crashed", refusal.reason)
        except Failure as failure:
            configs = "".join(f"; {kernel} had {config}" for kernel, config in choice.configs.items())
            raise Failure(failure.status, failure.reason + configs) from None
        if choice.is_last:
            break
    return min(verdicts, key=lambda verdict: verdict.margin or 0), unsent


def repeat_command(plugin: LoadedPlugin, case: Any, provider_name: str, seed: int, backward: bool) -> str:
    mode = "full" if backward else "forward"
    common = f"--provider={shlex.quote(plugin.typed(provider_name))} --mode={mode} --seed={seed}"
    return f"kcli verify {shlex.quote(plugin.source.kernel)} {cases.as_options(case)} {common}"


def verify_case(
    plugin: LoadedPlugin,
    case: Any,
    provider_names: Sequence[str],
    device: torch.device,
    seed: int,
    gradients: bool,
    compiler: Compiler,
    save_in: Path | None = None,
) -> Iterator[Check]:
    """Check the named providers, or else the kernel under test, in each of the kernel's stages."""
    for stage_name, stage in plugin.stages.items():
        providers = load_providers(stage, provider_names or list(stage.providers)[:1])
        forget_compiled(providers)
        backward = gradients and bool(stage.gradients)
        label = f"{plugin.name} ({cases.summarise(case)})"
        trial = None
        for provider in providers:
            if provider.role == "floor":
                continue
            check = Check(
                kernel=plugin.name,
                stage=stage_name,
                provider=provider.label,
                role=provider.role,
                case=cases.summarise(case),
                params=dataclasses.asdict(case),
                repeat=repeat_command(plugin, case, provider.name, seed, backward),
            )
            try:
                provider.require_available(device)
                if machine.interpreting() and not is_small(stage, case):
                    raise Failure("skipped", "left for a GPU: too large for the interpreter")
                with machine.memory_guard(device, label, stage, case, backward):
                    trial = trial or Trial(stage, case, device, seed, backward)
                    verdict, remark = _check_each_config(trial, provider, device, compiler)
            except machine.TooLarge as error:
                yield dataclasses.replace(check, status="skipped", reason=str(error))
            except Failure as failure:
                check = dataclasses.replace(check, status=failure.status, reason=failure.reason)
                if save_in and trial and failure.status in FAULTS:
                    facts = {"params": check.params, "reason": check.reason, "repeat": check.repeat}
                    stem = " ".join(filter(None, (plugin.name, stage_name, provider.label)))
                    check = dataclasses.replace(check, saved=str(save_failure(save_in, stem, trial, facts)))
                yield check
            except DeviceLost as error:
                yield dataclasses.replace(check, status="crashed", reason=str(error))
                raise
            else:
                yield dataclasses.replace(
                    check,
                    reason=remark,
                    margin=verdict.margin,
                    max_error=verdict.max_error,
                    checked_part=verdict.part,
                    figures=verdict.figures,
                )
