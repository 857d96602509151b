"""The process in which a sweep's providers run. It may hang or die at any point."""

import contextlib
import gc
import importlib
import logging
import pkgutil
from multiprocessing.connection import Connection
from typing import Any

import torch

from kcli.benchmark import environment
from kcli.benchmark.bench import measure_ceilings, method_for, race_rows, run_race
from kcli.benchmark.race import Race
from kcli.benchmark.turns import WAITING, own_turn
from kcli.core import launches, machine, registry
from kcli.core.compat import load_dynamo
from kcli.core.errors import InputError, one_line
from kcli.core.providers import (
    DeviceLost,
    Failure,
    LoadedProvider,
    as_failure,
    forget_compiled,
    load_providers,
)
from kcli.results.schema import Row
from kcli.sweep.messages import Activity, GivingUp, Measure, Probe, Ready, Start, Turn
from kcli.sweep.probe import Bound, find_bound

log = logging.getLogger(__name__)


def serve(descriptor: str, *modules: str) -> None:
    connection = Connection(int(descriptor))
    load_dynamo()  # now, and not within some provider's time limit
    environment.library_versions("torch")
    for module in modules:
        with contextlib.suppress(Exception):  # its provider reports that
            importlib.import_module(module)
    try:
        start: Start = connection.recv()
        device = machine.select_device(str(start.settings.device))
        with own_turn(device, lambda: connection.send(Activity(WAITING))):
            pkgutil.resolve_name(start.server)(connection, start).answer_forever()
    except Exception as error:
        log.debug("the worker gave up", exc_info=True)
        connection.send(
            GivingUp(str(error) if isinstance(error, DeviceLost | InputError) else one_line(error))
        )


class Server:
    def __init__(self, connection: Connection, start: Start) -> None:
        logging.basicConfig(format="%(message)s")
        logging.getLogger("kcli").setLevel(start.log_level)
        self.connection, self.settings = connection, start.settings
        self.device = start.settings.device
        self.plugin = registry.load(*start.source)
        name, tuned = environment.device_name(self.device), self.plugin.tuned(self.device)
        ready = Ready(name, method_for(self.settings), self.plugin.code, tuned)
        self.warm_up()
        connection.send(ready)

    def warm_up(self) -> None:
        """Paid now, and not within some provider's time limit."""

    def answer(self, request: Any) -> Any:
        raise NotImplementedError

    def report(self, activity: str) -> None:
        self.connection.send(Activity(activity))

    def announce(self, provider: LoadedProvider | None) -> None:
        self.connection.send(Turn((provider.name, provider.path) if provider else None))

    def answer_forever(self) -> None:
        frozen = False
        while True:
            request = self.connection.recv()
            self.connection.send(self.answer(request))
            # Each race starts from an empty allocator, whatever ran before it.
            gc.collect()
            torch.cuda.empty_cache()
            if not isinstance(request, Probe) and not frozen:
                frozen = True
                gc.freeze()  # the peers are imported by now, and walking them all takes longer than a race


class SweepServer(Server):
    last_case = None

    def warm_up(self) -> None:
        if self.device.type == "cuda":
            launches.settle_cache()
        measure_ceilings(self.device)

    def answer(self, request: Probe | Measure) -> Bound | list[Row]:
        if isinstance(request, Measure):
            return self._measure(request)
        cases = [self.plugin.spec.case(**params) for params in request.cases]
        return find_bound(self.plugin, cases, self.settings)

    def _measure(self, request: Measure) -> list[Row]:
        case, stage = self.plugin.spec.case(**request.params), self.plugin.stages[request.stage]
        if case != self.last_case:
            forget_compiled(self.plugin.providers(request.provider_names))
            self.last_case = case
        race = Race(stage, case, request.mode, load_providers(stage, request.provider_names), self.device)
        race.drop_unavailable()
        for state in race.running:
            key = (state.provider.name, state.provider.path)
            if fault := request.stopped.get(key) or request.stopped.get(None):
                state.stop(*fault)
        race.on_turn = self.announce
        try:
            with as_failure(self.device):
                self._run(race)
        except Failure as failure:  # of the inputs or the truth
            for state in race.running:
                state.stop(failure.status, failure.reason)
        return race_rows(self.plugin, request.stage, race, self.settings, request.labels)

    def _run(self, race: Race) -> None:
        try:
            run_race(self.plugin, race, self.settings, self.report)
        except machine.TooLarge as error:
            raise Failure("oom", str(error)) from None
