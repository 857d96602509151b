"""A sweep from its series to its stored rows."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from kcli.benchmark.bench import Settings, plan_races
from kcli.benchmark.turns import WAITING, own_turn
from kcli.core import cases
from kcli.core.compat import INDUCTOR
from kcli.core.registry import LoadedPlugin
from kcli.results.schema import Row
from kcli.results.store import RunWriter
from kcli.sweep.messages import Fault, Measure, Probe, ProviderKey
from kcli.sweep.plan import Series
from kcli.sweep.precompiling import Call, calls_of, precompile
from kcli.sweep.probe import Bound
from kcli.sweep.ranks import Rank
from kcli.sweep.resume import Finished
from kcli.sweep.supervisor import Worker, WorkerLost

# torch.compile takes seconds for each case on a GPU, and many on a CPU.
_COMPILED_ON_GPU, _COMPILED_ON_CPU = 16, 2  # the most cases: of one kernel, and of all

Work = Sequence[tuple[LoadedPlugin, Sequence[Series]]]
Progress = Callable[[int], contextlib.AbstractContextManager[Callable[[int, str], None]]]


class _Point(NamedTuple):
    case: Any
    labels: Mapping[str, Any]
    rank: int


def _distinct_cases(planned: Sequence[Series]) -> list[Any]:
    return list({repr(case): case for series in planned for case in series.cases}.values())


@dataclasses.dataclass
class Sweep:
    writer: RunWriter
    settings: Settings
    rank: Rank
    timeout: float
    jobs: int
    overwrite: bool
    notice: Callable[[str], None]
    progress: Progress
    rows: list[Row] = dataclasses.field(default_factory=list)
    """Of this rank's cases so far: those just measured, and those found in the store."""
    _all_cases: int = 0

    def run_all(self, work: Work) -> bool:
        """Returns whether any kernel's worker could not be kept going. That stops no other kernel."""
        # The others have none of the providers, or of the modes.
        work = [(p, planned) for p, planned in work if plan_races(p, p.spec.case(), self.settings)]
        self._all_cases = sum(len(_distinct_cases(planned)) for _, planned in work)
        any_lost = False
        with contextlib.ExitStack() as stack:
            workers = [stack.enter_context(contextlib.closing(self._new_worker(p))) for p, _ in work]
            for turn, (plugin, planned) in enumerate(work):
                self._work_ahead(work, workers, turn)
                place = f" (kernel {turn + 1} of {len(work)})" if len(work) > 1 else ""
                try:
                    self.run(plugin, planned, workers[turn], place)
                except WorkerLost as lost:
                    self.notice(f"error: gave up on {plugin.name}: {lost}")
                    any_lost = True
                workers[turn].close()
        return any_lost

    def run(self, plugin: LoadedPlugin, planned: Sequence[Series], worker: Worker, place: str) -> None:
        ready = worker.start()
        points = self._points(plugin, planned, worker)
        settings = self._settings_for(plugin, len(points))
        if settings is not self.settings:
            self._name_left_out(plugin, settings.provider_names)
        own = [point for point in points if point.rank == self.rank.number]
        finished = None if self.overwrite else Finished(self.writer.folder, plugin.name, settings, ready)
        work = [(p, races) for p in own if (races := self._unfinished(plugin, p, settings, finished))]

        share = f", rank {self.rank.number} of {self.rank.size}" if self.rank.size > 1 else ""
        share += f", which takes {len(own):,} of {len(points):,} case(s)" if share else ""
        known = len(own) - len(work)
        skipped = f"; {known:,} already stored (--overwrite measures them again)" if known else ""
        self.notice(
            f"{plugin.name}{place} on {ready.device}{share}: {len(work):,} case(s) to measure{skipped}"
        )
        with self.progress(len(work)) as show:
            for done, (point, races) in enumerate(work):
                self._measure(worker, point, races, settings, functools.partial(show, done))

    def _new_worker(self, plugin: LoadedPlugin) -> Worker:
        return Worker("kcli.sweep.worker:SweepServer", plugin.source, self.settings, self.timeout)

    def _work_ahead(self, work: Work, workers: Sequence[Worker], turn: int) -> None:
        """A worker's imports would take as long as many races."""
        if self.jobs == 1:
            return
        if self.settings.device.type != "cuda":
            if turn % self.jobs == 0:  # imports would disturb a race on the CPU, so they run together
                for worker in workers[turn : turn + self.jobs]:
                    worker.launch()
            return
        coming = slice(turn + 1, turn + 2) if turn else slice(2)
        for (plugin, _), worker in zip(work[coming], workers[coming], strict=True):
            worker.launch(*self._modules(plugin))
        if turn == 0:
            self._precompile(work)

    def _modules(self, plugin: LoadedPlugin) -> list[str]:
        specs = [provider.spec for provider in plugin.providers(self.settings.provider_names)]
        inductor = [INDUCTOR] if any(spec.compile for spec in specs) else []
        return [*inductor, *dict.fromkeys(spec.requires for spec in specs if spec.requires)]

    def _precompile(self, work: Work) -> None:
        calls: list[Call] = []
        for plugin, planned in work:
            every = _distinct_cases(planned)
            settings = self._settings_for(plugin, len(every))
            for case in every[self.rank.number :: self.rank.size]:
                calls += calls_of(plugin, case, settings)
        self.notice(f"Compiling for {len(calls):,} call(s), in {self.jobs} processes.")
        device = self.settings.device
        with (
            own_turn(device, functools.cache(lambda: self.notice(WAITING))),
            self.progress(len(calls)) as show,
        ):
            precompile(calls, device, self.jobs, self.timeout, show)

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

    def _settings_for(self, plugin: LoadedPlugin, case_count: int) -> Settings:
        """Without the peers that `torch.compile` makes, if there are too many cases."""
        on_gpu = self.settings.device.type == "cuda"
        is_few = case_count <= _COMPILED_ON_GPU if on_gpu else self._all_cases <= _COMPILED_ON_CPU
        if is_few or self.settings.provider_names:
            return self.settings
        kept = [p.name for p in plugin.providers() if p.role == "kernel" or not p.spec.compile]
        return dataclasses.replace(self.settings, provider_names=list(dict.fromkeys(kept)))

    def _name_left_out(self, plugin: LoadedPlugin, kept: Sequence[str]) -> None:
        if left_out := ", ".join(dict.fromkeys(p.name for p in plugin.providers() if p.name not in kept)):
            self.notice(
                f"{plugin.name}: left out {left_out}, which compiles for each case; --provider adds it"
            )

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
