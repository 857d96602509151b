"""Check, time and check again all providers of one case in one mode."""

import gc
import itertools
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from kcli.api import Inputs, Stage
from kcli.benchmark.clocks import Clock
from kcli.benchmark.graphs import GraphClock
from kcli.benchmark.sampling import IsEnough, Sampler
from kcli.benchmark.workload import MAX_SETS, Rotation, Workload
from kcli.core.providers import DeviceLost, Failure, LoadedProvider, as_failure, without_interpreter
from kcli.correctness.trial import Trial, Verdict

_NOT_TIMED = "Triton needs a GPU to be timed; the interpreter's time is not a speed"

Report = Callable[[str], None]
"""Told what is about to happen, for a progress bar."""


@dataclass
class ProviderState:
    """What is known of one provider so far."""

    provider: LoadedProvider
    status: str = "ok"
    reason: str | None = None
    seed: int | None = None
    """Of the inputs that it was last checked on."""
    verdict: Verdict | None = None
    sampler: Sampler | None = None

    def stop(self, status: str, reason: str) -> None:
        self.status, self.reason, self.sampler = status, reason, None


class Race:
    def __init__(
        self,
        stage: Stage[Any],
        case: Any,
        mode: str,
        providers: Sequence[LoadedProvider],
        device: torch.device,
    ) -> None:
        self.stage, self.case, self.mode, self.device = stage, case, mode, device
        self.backward = mode != "forward"
        self.states = [ProviderState(provider) for provider in providers]
        self.on_turn: Callable[[LoadedProvider | None], None] = lambda provider: None
        """Called with the provider that runs next, so that a hang or a crash can be put down to it."""
        self.around: Callable[[LoadedProvider], AbstractContextManager[object]] = nullcontext
        """Wraps each turn of a provider, its backward passes included."""

    @property
    def running(self) -> list[ProviderState]:
        return [state for state in self.states if state.status == "ok"]

    def drop_unavailable(self) -> None:
        self.each(self.running, lambda state: state.provider.require_available(self.device))

    def run(
        self, clock: Clock, seed: int, report: Report, is_enough: IsEnough, checks_again: bool = True
    ) -> None:
        self.drop_unavailable()
        self._check(seed, None, report)
        if not self.running:
            return
        rotation = Rotation(self.stage, self.case, self.device, seed + 1, clock.cache_bytes)

        def warm_up(state: ProviderState) -> None:
            report(f"warming up {state.provider.name}")
            state.sampler = Sampler(Workload(self.stage, state.provider, self.mode, rotation), clock)
            if isinstance(clock, GraphClock) and state.provider.role != "floor":
                clock.check(state.sampler.workload)

        self.each(self.running, warm_up)
        self._sample(report, is_enough)
        if checks_again:  # in tensors that were timed, and with values that no provider has seen
            self._check(seed + 1 + 2 * MAX_SETS, rotation.sets[0], report)

    def _check(self, seed: int, reuse: Inputs | None, report: Report) -> None:
        states = [state for state in self.running if state.provider.role != "floor"]
        if not states:
            return
        report("computing the truth")
        trial = Trial(self.stage, self.case, self.device, seed, self.backward)

        def check(state: ProviderState) -> None:
            report(f"checking {state.provider.name}")
            state.seed = seed
            state.verdict = trial.check(state.provider, reuse)

        self.each(states, check, "after timing, " if reuse else "")

    def _sample(self, report: Report, is_enough: IsEnough) -> None:
        gc.collect()
        start = time.perf_counter()
        for rounds in itertools.count():
            states = self.running
            samplers = [state.sampler for state in states if state.sampler]
            if is_enough(samplers, rounds, time.perf_counter() - start):
                return
            if rounds % 10 == 0:
                report(f"timing, round {rounds + 1}")
            first = rounds % len(states)  # rotate, so that no provider always runs after the same one
            self.each(
                states[first:] + states[:first],
                lambda state: state.sampler.sample() if state.sampler else None,
            )

    def each(
        self, states: Sequence[ProviderState], step: Callable[[ProviderState], object], when: str = ""
    ) -> None:
        """Run the step for each provider. One that fails is stopped, and the others go on."""
        for state in states:
            self.on_turn(state.provider)
            try:
                with (
                    self.around(state.provider),
                    as_failure(self.device),
                    without_interpreter(state.provider, _NOT_TIMED),
                ):
                    step(state)
            except Failure as failure:
                state.stop(failure.status, when + failure.reason)
            except DeviceLost as error:
                state.stop("crashed", str(error))
                for other in self.running:
                    other.stop("skipped", f"{state.provider.name} left the GPU unusable")
                raise
        self.on_turn(None)
