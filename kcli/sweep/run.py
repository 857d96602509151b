"""A sweep from its series to its stored rows."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from kcli.benchmark.bench import Settings, plan_races
from kcli.core import cases
from kcli.core.registry import LoadedPlugin
from kcli.results.schema import Row
from kcli.results.store import RunWriter
from kcli.sweep.messages import Fault, Measure, Probe, ProviderKey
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

    def run(self, plugin: LoadedPlugin, planned: Sequence[Series]) -> None:
        if not plan_races(plugin, plugin.spec.case(), self.settings):
            return  # it has none of the providers, or of the modes
        with contextlib.closing(
            Worker("kcli.sweep.worker:SweepServer", plugin.source, self.settings, self.timeout)
        ) as worker:
            ready = worker.start()
            points = self._points(plugin, planned, worker)
            settings = dataclasses.replace(
                self.settings, provider_names=self._provider_names(plugin, len(points))
            )
            own = [point for point in points if point.rank == self.rank.number]
            finished = None if self.overwrite else Finished(self.writer.folder, plugin.name, settings, ready)
            work = [(p, races) for p in own if (races := self._unfinished(plugin, p, settings, finished))]

            share = f", rank {self.rank.number} of {self.rank.size}" if self.rank.size > 1 else ""
            share += f", which takes {len(own):,} of {len(points):,} case(s)" if share else ""
            known = len(own) - len(work)
            skipped = f"; {known:,} already stored (--overwrite measures them again)" if known else ""
            self.notice(f"{plugin.name} on {ready.device}{share}: {len(work):,} case(s) to measure{skipped}")
            with self.progress(len(work)) as show:
                for done, (point, races) in enumerate(work):
                    self._measure(worker, point, races, settings, functools.partial(show, done))

    def _points(self, plugin: LoadedPlugin, planned: Sequence[Series], worker: Worker) -> list[_Point]:
        """Ranks are assigned before any case is dropped, so all agree whatever their memory or the store."""
        turns: dict[tuple[str, str | None], int] = {}
        points = {}
        for series in planned:
            fitting = self._fitting(plugin, series, worker)
            for position, case in enumerate(series.cases):
                key = (repr(case), series.labels.get("model"))
                turn = turns.setdefault(key, len(turns))
                if position < fitting and key not in points:
                    points[key] = _Point(case, series.labels, turn % self.rank.size)
        return list(points.values())

    def _fitting(self, plugin: LoadedPlugin, series: Series, worker: Worker) -> int:
        if not series.grows:
            return len(series.cases)
        try:
            bound: Bound = worker.ask(Probe(list(map(dataclasses.asdict, series.cases))), lambda text: None)
        except WorkerLost as lost:
            self.notice(f"{plugin.name}: the memory probe failed, so no case is left out: {lost}")
            return len(series.cases)
        if bound.needed:
            self.notice(
                f"{plugin.name}: stopping before {cases.summarise(series.cases[bound.fitting])}, which needs "
                f"about {bound.needed / 2**30:,.1f} GiB of the {bound.free / 2**30:,.1f} free"
            )
        return bound.fitting

    def _provider_names(self, plugin: LoadedPlugin, case_count: int) -> Sequence[str]:
        if self.settings.provider_names or case_count <= _MOST_CASES_TO_COMPILE[self.settings.device.type]:
            return self.settings.provider_names
        providers = plugin.providers()
        kept = [p.name for p in providers if p.role == "kernel" or not p.spec.compile]
        if left_out := ", ".join(dict.fromkeys(p.name for p in providers if p.name not in kept)):
            self.notice(
                f"{plugin.name}: left out {left_out}, which compiles for each case; --provider adds it"
            )
        return list(dict.fromkeys(kept))

    def _unfinished(
        self, plugin: LoadedPlugin, point: _Point, settings: Settings, finished: Finished | None
    ) -> list[tuple[str | None, str]]:
        """The stages and modes still to measure. The rows of the others are taken from the store."""
        races = []
        for stage, race in plan_races(plugin, point.case, settings):
            providers, model = [state.provider for state in race.states], point.labels.get("model")
            if rows := finished and finished.rows(point.case, model, stage, race.mode, providers):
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
        """A provider that hangs or kills the worker is dropped from this case, and the race starts again."""
        params, summary = dataclasses.asdict(point.case), cases.summarise(point.case)
        stopped_in: dict[str | None, dict[ProviderKey | None, Fault]] = {}
        for stage, mode in races:
            stopped = stopped_in.setdefault(stage, {})
            request = Measure(params, stage, mode, settings.provider_names, point.labels, stopped)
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
