"""A local search. From the best candidate so far it changes one field, and if that gains nothing, two."""

import random
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kcli.sweep.messages import Fault
from kcli.sweep.supervisor import Worker, WorkerLost
from kcli.tune.candidates import Candidate, Knob, Moves, changed
from kcli.tune.messages import Heat, Outcome

_LEAST_GAIN = 0.003
_HEAT_SIZE = 96
_MOST_COMBINED = 12


class Search:
    def __init__(
        self,
        worker: Worker,
        params: Mapping[str, Any],
        mode: str,
        moves: Moves,
        report: Callable[[str], None],
    ) -> None:
        self._worker, self._params, self._mode = worker, params, mode
        self._moves, self._report = moves, report
        self.tried: dict[Candidate, Outcome] = {}
        self.ran_out = False

    def race(self, candidates: Sequence[Candidate], is_final: bool = False) -> list[Outcome]:
        """A candidate that hangs or kills the worker is dropped, and the race starts again."""
        stopped: dict[int, Fault] = {}
        while True:
            try:
                answer = self._worker.ask(
                    Heat(self._params, self._mode, candidates, stopped, is_final), self._report
                )
            except WorkerLost as lost:
                if not lost.culprit or int(lost.culprit[0]) in stopped:
                    raise
                stopped[int(lost.culprit[0])] = lost.fault
                continue
            if isinstance(answer, Exception):
                raise answer
            return list(answer)

    def best_from(self, start: Candidate, deadline: float) -> Candidate:
        best, longest = start, 0.0
        while waiting := self._untried(self._moves.single(best)) or self._untried(self._moves.double(best)):
            began = time.monotonic()
            if self.tried and began + longest > deadline:
                self.ran_out = True
                break
            best = self._step(best, waiting)
            longest = max(longest, time.monotonic() - began)
        return best

    def _untried(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        fresh = [candidate for candidate in dict.fromkeys(candidates) if candidate not in self.tried]
        return random.Random(0).sample(fresh, _HEAT_SIZE) if len(fresh) > _HEAT_SIZE else fresh

    def _step(self, best: Candidate, others: Sequence[Candidate]) -> Candidate:
        gainers = self._faster_than(best, others)
        if len(gainers) < 2:
            return gainers[0] if gainers else best
        # Gains in different fields often add up, and those in different kernels always do.
        changes: dict[Knob, Any] = {}
        combined = []
        for gainer in gainers:
            changes = dict(gainer - best) | changes
            combined.append(changed(best, changes))
        more = self._untried(combined)[:_MOST_COMBINED]
        return (self._faster_than(gainers[0], more) or gainers)[0] if more else gainers[0]

    def _faster_than(self, best: Candidate, others: Sequence[Candidate]) -> list[Candidate]:
        """Fastest first. Any right one beats a first that fails."""
        candidates = list(dict.fromkeys([best, *others]))
        outcomes = dict(zip(candidates, self.race(candidates), strict=True))
        self.tried |= outcomes
        faster = [
            (outcome.ratio.value if outcome.ratio else outcome.median_us, candidate)
            for candidate, outcome in outcomes.items()
            if outcome.median_us and (not outcome.ratio or outcome.ratio.high < 1 - _LEAST_GAIN)
        ]
        return [candidate for _, candidate in sorted(faster, key=lambda pair: pair[0])]
