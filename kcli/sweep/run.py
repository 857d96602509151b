"""A sweep from its series to its stored rows."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from kcli.benchmark.bench import Settings, plan_races
from kcli.core import cases
from kcli.core.registry import Kernel
from kcli.results.schema import Row
from kcli.results.store import RunWriter
from kcli.sweep.messages import Entrant, Fault, Measure, Probe
from kcli.sweep.plan import Series
from kcli.sweep.probe import Bound
from kcli.sweep.ranks import Rank
from kcli.sweep.resume import Finished
from kcli.sweep.supervisor import Worker, WorkerLost

# torch.compile takes seconds for each case on a GPU, and many on a CPU.
_MOST_CASES_TO_COMPILE = {"cuda": 16, "cpu": 2}

Progress = Callable[[int], contextlib.AbstractContextManager[Callable[[int, str], None]]]


class _Point(NamedTuple):
    case: Any
    labels: Mapping[str, Any]
    rank: int


@dataclasses.dataclass
class Sweep:
    writer: RunWriter
    settings: Settings
    rank: Rank
    timeout: float
    overwrite: bool
    notice: Callable[[str], None]
    progress: Progress
    rows: list[Row] = dataclasses.field(default_factory=list)
    """Of this rank's cases so far: those just measured, and those found in the store."""

    def run(self, kernel: Kernel, planned: Sequence[Series]) -> None:
        if not plan_races(kernel, kernel.plugin.case(), self.settings):
            return  # it has none of the providers, or of the modes
        with contextlib.closing(Worker(kernel.name, self.settings, self.timeout)) as worker:
            ready = worker.start()
            points = self._points(kernel, planned, worker)
            settings = dataclasses.replace(self.settings, providers=self._providers(kernel, len(points)))
            own = [point for point in points if point.rank == self.rank.number]
            finished = None if self.overwrite else Finished(self.writer.folder, kernel.name, settings, ready)
            work = [(p, races) for p in own if (races := self._unfinished(kernel, p, settings, finished))]

            share = f", rank {self.rank.number} of {self.rank.size}" if self.rank.size > 1 else ""
            known = len(own) - len(work)
            skipped = f"; {known:,} already stored (--overwrite measures them again)" if known else ""
            self.notice(f"{kernel.name} on {ready.device}{share}: {len(work):,} case(s) to measure{skipped}")
            with self.progress(len(work)) as show:
                for done, (point, races) in enumerate(work):
                    self._measure(worker, point, races, settings, functools.partial(show, done))

    def _points(self, kernel: Kernel, planned: Sequence[Series], worker: Worker) -> list[_Point]:
        """Dealt out before any is dropped, so that ranks agree whatever their memory, or the store, holds."""
        turns: dict[tuple[str, str | None], int] = {}
        points = {}
        for series in planned:
            fitting = self._fitting(kernel, series, worker)
            for position, case in enumerate(series.cases):
                key = (repr(case), series.labels.get("model"))
                turn = turns.setdefault(key, len(turns))
                if position < fitting and key not in points:
                    points[key] = _Point(case, series.labels, turn % self.rank.size)
        return list(points.values())

    def _fitting(self, kernel: Kernel, series: Series, worker: Worker) -> int:
        if not series.grows:
            return len(series.cases)
        try:
            bound: Bound = worker.ask(Probe(list(map(dataclasses.asdict, series.cases))), lambda text: None)
        except WorkerLost as lost:
            self.notice(f"{kernel.name}: the memory probe failed, so no case is left out: {lost}")
            return len(series.cases)
        if bound.needed:
            self.notice(
                f"{kernel.name}: stopping before {cases.summarise(series.cases[bound.fitting])}, which needs "
                f"about {bound.needed / 2**30:,.1f} GiB of the {bound.free / 2**30:,.1f} free"
            )
        return bound.fitting

    def _providers(self, kernel: Kernel, case_count: int) -> Sequence[str]:
        if self.settings.providers or case_count <= _MOST_CASES_TO_COMPILE[self.settings.device.type]:
            return self.settings.providers
        entrants = kernel.entrants()
        kept = [c.name for c in entrants if c.role == "kernel" or not c.provider.compile]
        if left_out := ", ".join(dict.fromkeys(c.name for c in entrants if c.name not in kept)):
            self.notice(
                f"{kernel.name}: left out {left_out}, which compiles for each case; --provider adds it"
            )
        return list(dict.fromkeys(kept))

    def _unfinished(
        self, kernel: Kernel, point: _Point, settings: Settings, finished: Finished | None
    ) -> list[tuple[str | None, str]]:
        """The stages and modes still to measure. The rows of the others are taken from the store."""
        races = []
        for stage, race in plan_races(kernel, point.case, settings):
            entrants, model = [lane.contender for lane in race.lanes], point.labels.get("model")
            if rows := finished and finished.rows(point.case, model, stage, race.mode, entrants):
                self.rows += rows
            else:
                races.append((stage, race.mode))
        return races

    def _measure(
        self,
        worker: Worker,
        point: _Point,
        races: Sequence[tuple[str | None, str]],
        settings: Settings,
        show: Callable[[str], None],
    ) -> None:
        """Whoever loses a worker is out of this case, and the others start again without it."""
        params, summary = dataclasses.asdict(point.case), cases.summarise(point.case)
        stopped_in: dict[str | None, dict[Entrant | None, Fault]] = {}
        for stage, mode in races:
            stopped = stopped_in.setdefault(stage, {})
            request = Measure(params, stage, mode, settings.providers, point.labels, stopped)
            while True:
                try:
                    rows = worker.ask(request, lambda text: show(f"{summary}: {text}"))
                    break
                except WorkerLost as lost:
                    if lost.culprit in stopped:
                        raise
                    stopped[lost.culprit] = lost.fault
                    self.notice(f"{summary}: {lost.culprit[0] if lost.culprit else 'the case'}: {lost}")
            self.rows += rows
            self.writer.add(rows)
