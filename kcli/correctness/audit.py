"""Testing the check: every wrong kernel must be caught by some case, in every dtype."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from kcli.api import Stage
from kcli.core import cases
from kcli.core.providers import Failure, LoadedProvider, as_failure
from kcli.core.registry import LoadedPlugin
from kcli.correctness import mutants, runs, tensors
from kcli.correctness.answers import Answers
from kcli.correctness.autotuning import ConfigChoice
from kcli.correctness.trial import Trial
from kcli.correctness.verify import interpreter_limits, is_small


@dataclass(frozen=True)
class Finding:
    kernel: str
    stage: str | None
    dtype: str | None
    mutant: str
    status: str
    """caught; missed; refused, for a right kernel; or skipped, where no case can be audited here."""
    case: str | None = None
    reason: str | None = None


def by_dtype(suite: Sequence[Any]) -> dict[str | None, list[Any]]:
    groups: dict[str | None, list[Any]] = {}
    for case in suite:
        groups.setdefault(cases.case_dtype(case), []).append(case)
    return groups


def audit_cases(
    plugin: LoadedPlugin, suite: Sequence[Any], device: torch.device, seed: int
) -> Iterator[Finding]:
    """Audit each stage on `suite`, whose cases have one dtype."""
    dtype = cases.case_dtype(suite[0])
    for stage_name, stage in plugin.stages.items():
        outcomes: dict[str, tuple[str, str | None, str | None]] = {}
        skip_reason = "no case is small enough to audit"
        for case in (case for case in suite if is_small(stage, case)):
            try:
                for name, trial, mutant in _mutants(stage, case, device, seed):
                    if name not in outcomes or outcomes[name][0] != "caught":
                        outcomes[name] = _hunt(trial, mutant, cases.summarise(case), device)
            except Failure as failure:
                skip_reason = failure.reason
                if failure.status != "skipped":
                    # A check that refuses a right kernel would catch every mutant, and prove nothing.
                    outcomes["a right kernel"] = "refused", cases.summarise(case), failure.reason
        for name, outcome in (outcomes or {"all": ("skipped", None, skip_reason)}).items():
            yield Finding(plugin.name, stage_name, dtype, name, *outcome)


def _mutants(
    stage: Stage[Any], case: Any, device: torch.device, seed: int
) -> Iterator[tuple[str, Trial, LoadedProvider]]:
    """Faults in outputs meet a forward-only check, so that a spoilt gradient cannot give them away."""
    for backward in (False, True) if stage.gradients else (False,):
        trial, other = (
            Trial(stage, case, device, seed, backward),
            Answers(stage, case, device, seed + 1, backward),
        )
        if trial.answers.part:
            raise Failure("skipped", "no case is checked whole")
        right = mutants.right_kernel(trial)
        with _guarded(trial, right, device):
            trial.check(right)
            stale = runs.run(other, right, tensors.duplicate(other.inputs), runs.Conditions())
        stale = {name: value for name, value in stale.items() if (name in stage.outputs) != backward}
        for name, mutant in mutants.generic_mutants(trial, stale, cases.case_dtype(case)).items():
            yield name, trial, mutant
    for name, function in stage.mutants.items():
        yield name, trial, mutants.as_kernel(trial, function)


@contextmanager
def _guarded(trial: Trial, provider: LoadedProvider, device: torch.device) -> Iterator[None]:
    """Without a reference, the kernel under test is what runs."""
    limits = interpreter_limits(provider, trial) if trial.stage.reference is None else nullcontext()
    with as_failure(device), ConfigChoice(0).pinned(), limits:
        yield


def _hunt(
    trial: Trial, mutant: LoadedProvider, case: str, device: torch.device
) -> tuple[str, str | None, str | None]:
    try:
        with _guarded(trial, mutant, device):
            trial.check(mutant)
    except Failure as failure:
        if failure.status == "wrong":
            return "caught", case, failure.reason
        return "missed", None, f"it did not run: {failure.reason}"
    return "missed", None, "it passes every case"
