"""An iterated local search.

A descent changes one field at a time, and two where that gains nothing. From where it ends, the search jumps
to random configs, and descends again from the fastest of those.
"""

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
_JUMPS, _FRUITLESS_DESCENTS = 48, 2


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
        self._chance, self._longest_step = random.Random(0), 0.0

    def race(self, candidates: Sequence[Candidate], is_final: bool = False) -> list[Outcome]:
        """A candidate that hangs or kills the worker is dropped, and the race starts again."""
        stopped: dict[int, Fault] = {}
        while True:
            heat = Heat(self._params, self._mode, candidates, stopped, is_final)
            try:
                return list(self._worker.ask(heat, self._report))
            except WorkerLost as lost:
                if not lost.culprit or int(lost.culprit[0]) in stopped:
                    raise
                stopped[int(lost.culprit[0])] = lost.fault

    def best_from(self, start: Candidate, deadline: float) -> Candidate:
        best, fruitless = self._descend(start, deadline), 0
        while fruitless < _FRUITLESS_DESCENTS and self._has_time(deadline):
            fruitless += 1
            jumps = self._untried([self._moves.jump(best, self._chance) for _ in range(_JUMPS)])
            if jumps and (landed := self._ranked(best, jumps)):
                other = self._descend(landed[0][0], deadline)
                if self._faster_than(best, [other]):
                    best, fruitless = other, 0
        return best

    def _descend(self, best: Candidate, deadline: float) -> Candidate:
        while waiting := self._untried(self._moves.single(best)) or self._untried(self._moves.double(best)):
            if self.tried and not self._has_time(deadline):
                break
            began = time.monotonic()
            best = self._step(best, waiting)
            self._longest_step = max(self._longest_step, time.monotonic() - began)
        return best

    def _has_time(self, deadline: float) -> bool:
        self.ran_out |= time.monotonic() + self._longest_step > deadline
        return not self.ran_out

    def _untried(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        fresh = [candidate for candidate in dict.fromkeys(candidates) if candidate not in self.tried]
        return self._chance.sample(fresh, _HEAT_SIZE) if len(fresh) > _HEAT_SIZE else fresh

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
        more = self._untried(combined)
        return (self._faster_than(gainers[0], more) or gainers)[0] if more else gainers[0]

    def _faster_than(self, best: Candidate, others: Sequence[Candidate]) -> list[Candidate]:
        """Fastest first. Any right one beats a `best` that fails."""
        ranked = self._ranked(best, others)
        return [
            other for other, outcome in ranked if not outcome.ratio or outcome.ratio.high < 1 - _LEAST_GAIN
        ]

    def _ranked(self, best: Candidate, others: Sequence[Candidate]) -> list[tuple[Candidate, Outcome]]:
        """Those of the others that are right, fastest first."""
        candidates = list(dict.fromkeys([best, *others]))
        outcomes = list(zip(candidates, self.race(candidates), strict=True))
        self.tried |= outcomes
        timed = [pair for pair in outcomes[1:] if pair[1].median_us]
        return sorted(timed, key=lambda pair: pair[1].ratio or (pair[1].median_us,))
