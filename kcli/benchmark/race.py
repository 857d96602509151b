"""Check, time and check again all providers of one case in one mode."""

import gc
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kcli.api import Inputs, Stage
from kcli.benchmark.clocks import Clock
from kcli.benchmark.sampling import Sampler, is_enough
from kcli.benchmark.workload import MAX_SETS, Rotation, Workload
from kcli.core.providers import Contender, DeviceLost, Failure, as_failure, without_interpreter
from kcli.correctness.trial import Trial, Verdict

_NOT_TIMED = "Triton needs a GPU to be timed; the interpreter's time is not a speed"

Report = Callable[[str], None]
"""Told what is about to happen, for a progress bar."""


@dataclass
class Lane:
    """What is known of one contender so far."""

    contender: Contender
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
        self, stage: Stage[Any], case: Any, mode: str, entrants: Sequence[Contender], device: torch.device
    ) -> None:
        self.stage, self.case, self.mode, self.device = stage, case, mode, device
        self.backward = mode != "forward"
        self.lanes = [Lane(contender) for contender in entrants]
        self.on_turn: Callable[[Contender | None], None] = lambda contender: None
        """Told whose code runs next: if the process then hangs or dies, that is who to blame."""

    @property
    def running(self) -> list[Lane]:
        return [lane for lane in self.lanes if lane.status == "ok"]

    def drop_unavailable(self) -> None:
        self._each(self.running, lambda lane: lane.contender.require_available(self.device))

    def run(self, clock: Clock, seed: int, report: Report, seconds_each: float | None = None) -> None:
        self.drop_unavailable()
        self._check(seed, None, report)
        if not self.running:
            return
        rotation = Rotation(self.stage, self.case, self.device, seed + 1, clock.cache_bytes)

        def warm_up(lane: Lane) -> None:
            report(f"warming up {lane.contender.name}")
            lane.sampler = Sampler(Workload(self.stage, lane.contender, self.mode, rotation), clock)

        self._each(self.running, warm_up)
        self._sample(clock, report, seconds_each)
        # In tensors that were timed, and with values that no provider has seen.
        self._check(seed + 1 + 2 * MAX_SETS, rotation.sets[0], report)

    def _check(self, seed: int, reuse: Inputs | None, report: Report) -> None:
        lanes = [lane for lane in self.running if lane.contender.role != "floor"]
        if not lanes:
            return
        report("computing the truth")
        trial = Trial(self.stage, self.case, self.device, seed, self.backward)

        def check(lane: Lane) -> None:
            report(f"checking {lane.contender.name}")
            lane.seed = seed
            lane.verdict = trial.check(lane.contender, reuse)

        self._each(lanes, check, "after timing, " if reuse else "")

    def _sample(self, clock: Clock, report: Report, seconds_each: float | None) -> None:
        gc.collect()
        start = time.perf_counter()
        for rounds in itertools.count():
            lanes = self.running
            samplers = [lane.sampler for lane in lanes if lane.sampler]
            if is_enough(samplers, clock, rounds, time.perf_counter() - start, seconds_each):
                return
            if rounds % 10 == 0:
                report(f"timing, round {rounds + 1}")
            first = rounds % len(lanes)  # nobody always follows the same neighbour's heat
            self._each(
                lanes[first:] + lanes[:first], lambda lane: lane.sampler.sample() if lane.sampler else None
            )

    def _each(self, lanes: Sequence[Lane], step: Callable[[Lane], object], when: str = "") -> None:
        """Take one step in each lane. A provider that fails loses its lane, and the others go on."""
        for lane in lanes:
            self.on_turn(lane.contender)
            try:
                with as_failure(self.device), without_interpreter(lane.contender, _NOT_TIMED):
                    step(lane)
            except Failure as failure:
                lane.stop(failure.status, when + failure.reason)
            except DeviceLost as error:
                lane.stop("crashed", str(error))
                for other in self.running:
                    other.stop("skipped", f"{lane.contender.name} left the GPU unusable")
                raise
        self.on_turn(None)
