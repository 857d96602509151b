"""How far a growing series goes before memory ends: two measured points, and the line through them."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from kcli.api import Plugin
from kcli.benchmark.bench import Settings, plan_races
from kcli.benchmark.race import Race
from kcli.core import machine
from kcli.core.compat import AfterEachOperation, tree_leaves
from kcli.core.providers import Failure, as_failure, without_interpreter
from kcli.core.registry import LoadedPlugin
from kcli.correctness import calls
from kcli.correctness.answers import Answers

_TELLING_SHARE = 1 / 64  # of the free memory. Below it, small fixed costs bend the line
_USABLE_SHARE = 0.9


class Bound(NamedTuple):
    fitting: int
    """How many of the cases, from the first."""
    needed: float = 0
    """Bytes, by the first case that does not fit."""
    free: int = 0


def find_bound(plugin: LoadedPlugin, cases: Sequence[Any], settings: Settings) -> Bound:
    """By the first provider that runs, normally the kernel under test. A hungrier peer is recorded as oom."""
    free = machine.free_memory(settings.device)
    points: list[tuple[int, int]] = []
    for case in cases:
        if len(points) >= 2 and points[-1][1] >= _TELLING_SHARE * free:
            break
        try:
            if needed := _footprint(plugin, case, settings):
                points.append((_size(plugin.spec, case), needed))
        except machine.TooLarge:
            if len(points) >= 2:
                break
            return Bound(cases.index(case) + 1)  # the last one records why
    if len(points) < 2 or points[-2][0] == points[-1][0]:
        return Bound(len(cases))
    (small, small_bytes), (large, large_bytes) = points[-2:]
    slope = (large_bytes - small_bytes) / (large - small)
    for count, case in enumerate(cases):
        predicted = large_bytes + slope * (_size(plugin.spec, case) - large)
        if count and predicted > _USABLE_SHARE * free:
            return Bound(count, predicted, free)
    return Bound(len(cases))


def _size(spec: Plugin[Any], case: Any) -> int:
    length, batch = (getattr(case, axis) if axis else 1 for axis in (spec.length_axis, spec.batch_axis))
    return int(batch * length ** (2 if spec.quadratic else 1))


def _footprint(plugin: LoadedPlugin, case: Any, settings: Settings) -> int:
    """The bytes that checking and timing this case need; 0 if no provider runs it."""
    heaviest_mode = dict(plan_races(plugin, case, settings))
    needs = [0]
    for race in heaviest_mode.values():
        with machine.memory_guard(race.device, plugin.name, race.stage, case, race.backward):
            needs.append(_race_footprint(race))
    return max(needs)


def _race_footprint(race: Race) -> int:
    stage = race.stage
    for provider in (state.provider for state in race.states if not state.provider.spec.compile):
        try:
            with (
                as_failure(race.device),
                without_interpreter(provider, "too slow"),
                _PeakBytes() as one_pass,
            ):
                provider.require_available(race.device)
                inputs = calls.draw_inputs(stage, race.case, race.device, 0)
                calls.one_pass(stage, provider, inputs, race.backward)
        except Failure as failure:
            if failure.status == "oom":
                raise MemoryError from None
            continue
        with _PeakBytes() as truth:
            if not stage.part:  # with one, the truth does not grow
                Answers(stage, race.case, race.device, 0, race.backward)
        keeps_whole_yardstick = bool(stage.part) and not race.backward
        return (machine.COPIES_IN_A_CHECK + keeps_whole_yardstick) * one_pass.peak + truth.peak
    return 0


class _PeakBytes(AfterEachOperation):
    """The most that tensors made in the block held at once. PyTorch keeps no such count for a CPU."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._alive: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def after(self, operation: Any, result: Any) -> None:
        self._alive.update(t.untyped_storage() for t in tree_leaves(result) if isinstance(t, torch.Tensor))
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self._alive))
