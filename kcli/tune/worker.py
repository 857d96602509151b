"""The process in which candidates run, since any of them may hang or kill it."""

import os
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace

from kcli.api import Inputs, Unsupported, Wrong
from kcli.benchmark import paired
from kcli.benchmark.bench import clock_for, guarded
from kcli.benchmark.race import ProviderState, Race
from kcli.core import cases, launches
from kcli.core.configs import space_of, watched_sites, winners
from kcli.core.errors import InputError
from kcli.core.providers import Failure, as_failure, load_providers, without_interpreter
from kcli.correctness import calls
from kcli.correctness.trial import Trial
from kcli.sweep.worker import Server
from kcli.tune.candidates import applied
from kcli.tune.messages import Ground, Heat, Outcome, Survey

_FINAL_SEED_STEP = 1000


class TuneServer(Server):
    def warm_up(self) -> None:
        self._folder = winners.chosen_folder() or ""
        os.environ[winners.VARIABLE] = winners.OFF  # a candidate is a change to the heuristic
        self._provider = load_providers(self.plugin.spec)[0]
        self._raced: set[Hashable] = set()

    def answer(self, request: Survey | Heat) -> Ground | list[Outcome] | InputError:
        case = self.plugin.spec.case(**request.params)
        count = len(request.candidates) if isinstance(request, Heat) else 1
        providers = [replace(self._provider, name=str(position)) for position in range(count)]
        race = Race(self.plugin.spec, case, request.mode, providers, self.device)
        try:
            with guarded(self.plugin, race):
                return self._heat(race, request) if isinstance(request, Heat) else self._survey(race)
        except InputError as error:
            return InputError(str(error))

    def _draw(self, race: Race) -> Inputs:
        return calls.draw_inputs(race.stage, race.case, self.device, self.settings.seed)

    def _survey(self, race: Race) -> Ground:
        """The call runs for real, so that whatever it caches is sound before any launch is skipped."""
        inputs = self._draw(race)
        try:
            with as_failure(self.device), without_interpreter(self._provider, "tuning it needs a GPU"):
                self._provider.require_available(self.device)
                with watched_sites() as sites:
                    calls.one_pass(race.stage, self._provider, inputs, race.backward)
        except Failure as failure:
            raise InputError(f"{self.plugin.name} does not run this case: {failure.reason}") from None
        space = space_of(self.plugin.spec, self.device)
        return Ground(
            sites, space, {kind: winners.winners_file(self._folder, kind, self.device) for kind in space}
        )

    def _heat(self, race: Race, heat: Heat) -> list[Outcome]:
        for position, fault in heat.stopped.items():
            race.states[position].stop(*fault)
        race.on_turn = self.announce
        race.around = lambda provider: applied(heat.candidates[int(provider.name)])
        self._compile(race, heat.is_final)
        clock, seed = clock_for(self.settings), self.settings.seed + heat.is_final * _FINAL_SEED_STEP
        is_enough = paired.is_settled if heat.is_final else paired.is_screened
        race.run(clock, seed, self.report, is_enough, checks_again=heat.is_final)
        if heat.is_final:
            race.each(race.running[1:], lambda state: self._check_elsewhere(race, state, heat))
        return [_outcome(race.states[0], state) for state in race.states]

    def _check_elsewhere(self, race: Race, state: ProviderState, heat: Heat) -> None:
        """On those of the plugin's own cases that would take this winner too."""
        changed = {knob.site for knob, _ in heat.candidates[int(state.provider.name)]}
        stage, seed = race.stage, self.settings.seed
        for case in self.plugin.spec.verify_cases:
            self.report(f"checking {cases.summarise(case)}")
            with suppress(Unsupported):
                inputs = calls.draw_inputs(stage, case, self.device, seed)
                with launches.recorded(skip=True), launches.ZeroedAllocations(), watched_sites() as sites:
                    calls.one_pass(stage, state.provider, inputs, race.backward)
                try:
                    if changed & sites.keys():
                        Trial(stage, case, self.device, seed, race.backward).check(state.provider)
                except Wrong as error:
                    raise Wrong(f"at {cases.summarise(case)}, {error}") from None

    def _compile(self, race: Race, is_final: bool) -> None:
        """Also stops the candidates that repeat another."""
        inputs, found = self._draw(race), {}
        may_drop = not is_final and len(race.states) > 2  # a duel is between two that are known

        def rehearse(state: ProviderState) -> None:
            with (
                launches.recorded(skip=True) as made,
                launches.ZeroedAllocations() as in_torch,
                watched_sites() as sites,
            ):
                calls.one_pass(race.stage, state.provider, inputs, race.backward, as_checked=True)
            signature = (*((m.name, m.grid, m.scalars) for m in made), *in_torch.operations)
            # Where Triton launches nothing, a config may act in ways that do not show here.
            signature += () if made else (repr(sites),)
            if signature in self._raced and may_drop and state is not race.states[0]:
                state.stop("repeated", "it launches what another does")
            else:
                self._raced.add(signature)
                found[state.provider.name] = made

        race.each(race.running, rehearse)
        everything = (launch for made in found.values() for launch in made)
        lost = launches.compile_in_parallel(everything, self.report, patient=is_final)
        for state in race.running[1:]:
            if any(launch.uncompiled in lost for launch in found[state.provider.name]):
                state.stop("crashed", "the compiler died, or took several times as long as for the others")


def _outcome(first: ProviderState, state: ProviderState) -> Outcome:
    if not state.sampler:
        is_too_large = (state.reason or "").startswith("OutOfResources")
        return Outcome("too large" if is_too_large else state.status, state.reason)
    ratio = paired.ratio_of(first.sampler, state.sampler) if first.sampler else None
    return Outcome("ok", None, state.sampler.median_us, ratio)
