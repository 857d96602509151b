"""One draw of a case's inputs with its truth, against which any provider can be checked."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from kcli.api import Inputs, Stage, Wrong
from kcli.core import streams
from kcli.core.providers import LoadedProvider
from kcli.core.statuses import OWN_ROLES
from kcli.correctness import runs, tensors
from kcli.correctness.answers import Answers
from kcli.correctness.calls import Results
from kcli.correctness.closeness import is_final
from kcli.correctness.judging import Judgement, judge
from kcli.correctness.runs import Conditions

_DRAW_SEED_STEP = 1 << 21
_STREAM_TRIES = 3  # another process on the GPU can stretch any one measurement
_RERUN = Conditions("on a rerun")
_STRIDED = [
    Conditions("on a rerun with a transposed slice as the incoming gradient", tensors.with_rows_apart),
    Conditions("on a rerun with an incoming gradient whose last stride is 2", tensors.with_entries_apart),
]
_WHOLE = Conditions("with a gradient coming in everywhere", whole=True)


@dataclass(frozen=True)
class Verdict:
    """What a passed check found. The first two are None where only invariants were checked."""

    max_error: float | None
    margin: float | None
    """The share of the tightest allowance that is left: 1 for an exact result, 0 at the limit."""
    part: str | None
    figures: dict[str, float] = field(default_factory=dict)


class Trial:
    def __init__(self, stage: Stage[Any], case: Any, device: torch.device, seed: int, backward: bool) -> None:
        self.stage, self._device = stage, device
        self._draw = lambda draw: Answers(stage, case, device, seed + draw * _DRAW_SEED_STEP, backward)
        self.answers = self._draw(0)
        self.last_run: tuple[Answers, Results] = self.answers, {}
        """What was being judged when a check failed. A provider that crashed has no results."""

    def check(
        self,
        provider: LoadedProvider,
        reuse: Inputs | None = None,
        after_first_run: Callable[[], None] = lambda: None,
    ) -> Verdict:
        """Run the provider several times, in the tensors of `reuse` if given. Any fault raises `Wrong`."""
        answers = self.answers
        self.last_run = answers, {}
        inputs = tensors.overwrite(reuse, answers.inputs) if reuse else tensors.duplicate(answers.inputs)
        checks_streams = self._device.type == "cuda" and not reuse
        first = runs.run(answers, provider, inputs, Conditions())
        after_first_run()
        rerun = functools.partial(self._rerun, provider, inputs, first)
        if checks_streams:  # first, since a race makes any other complaint a riddle
            self._check_streams(provider, inputs)
        verdict = self._judge(provider, first, Conditions())
        repeated = [rerun(conditions) for conditions in _STRIDED if answers.backward]
        if not any(repeated):
            rerun(_RERUN)
        if checks_streams:
            when = "on a rerun whose inputs are still being written on the current stream"
            rerun(Conditions(when, around=functools.partial(tensors.arriving_late, inputs)))
        del first, rerun  # to make room for the whole yardstick
        if answers.backward and answers.part:
            whole = self._judge(provider, runs.run(answers, provider, inputs, _WHOLE), _WHOLE)
            return replace(verdict, margin=min(verdict.margin or 0, whole.margin or 0), part=whole.part)
        return verdict

    def _rerun(
        self, provider: LoadedProvider, inputs: Inputs, first: Results, conditions: Conditions
    ) -> bool:
        """Returns whether it gave the first run's bits."""
        results = runs.run(self.answers, provider, inputs, conditions)
        differing = [n for n in first if n not in results or not tensors.equal_bits(first[n], results[n])]
        # Other strides may change the order of a gradient's sums.
        unexplained = [name for name in differing if name in self.stage.outputs or not conditions.lay_out]
        if unexplained and provider.role in OWN_ROLES:
            self.last_run = self.answers, results
            raise Wrong(f"{unexplained[0]} has other bits {conditions.when}")
        if differing:
            self._judge(provider, results, conditions)
        return not differing

    def _check_streams(self, provider: LoadedProvider, inputs: Inputs) -> None:
        start = time.perf_counter()
        runs.run(self.answers, provider, inputs, _RERUN)
        host_us = (time.perf_counter() - start) * 1e6
        for _ in range(_STREAM_TRIES):
            strays: list[float] = []
            watch = functools.partial(streams.stray_work, host_us, strays)
            runs.run(self.answers, provider, inputs, _RERUN._replace(around=watch))
            if not strays:
                return
        raise Wrong(
            f"it leaves {sum(strays):.0f} µs of work on a stream that the current one does not wait for"
        )

    def _judge(self, provider: LoadedProvider, results: Results, conditions: Conditions) -> Verdict:
        try:
            found = judge(self.answers, results, provider, conditions.whole)
            excesses = self._settle(provider, found, conditions)
        except Wrong as error:
            self.last_run = self.answers, results
            raise Wrong(", ".join(filter(None, [conditions.when, str(error)]))) from None
        margin = 1 - max(excesses) if excesses else None
        return Verdict(found.max_error, margin, found.part, found.figures)

    def _settle(self, provider: LoadedProvider, found: Judgement, conditions: Conditions) -> list[float]:
        """Each result's excess. One that fails is pooled with further draws, until that is no chance."""
        pooled = dict(found.deviations)
        for draws in itertools.count(1):
            failing = [key for key, deviation in pooled.items() if deviation.excess > 1]
            if not failing:
                break
            if final := [key for key in failing if is_final(pooled[key], draws)]:
                raise Wrong(found.deviations[final[0]].complaint)
            answers = self._draw(draws)
            inputs = tensors.duplicate(answers.inputs)
            plain = conditions._replace(around=contextlib.nullcontext)
            further = judge(answers, runs.run(answers, provider, inputs, plain), provider, conditions.whole)
            pooled |= {key: pooled[key] + further.deviations[key] for key in failing}
        return [deviation.excess for deviation in pooled.values()]
