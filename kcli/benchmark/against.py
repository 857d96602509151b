"""Racing a provider in the working tree against itself at a git revision."""

import dataclasses
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from kcli.api import Stage
from kcli.benchmark import environment, paired
from kcli.benchmark.bench import Settings, clock_for, guarded, method_for
from kcli.benchmark.race import ProviderState, Race, Report
from kcli.core.errors import InputError, one_line
from kcli.core.providers import LoadedProvider, forget_compiled, load_providers
from kcli.core.registry import LoadedPlugin
from kcli.core.revision import Revision
from kcli.core.statuses import FAULTS
from kcli.correctness.calls import modes_of


@dataclasses.dataclass(frozen=True)
class Change:
    """One case in one mode. `before` is the revision."""

    kernel: str
    stage: str | None
    provider: str
    mode: str
    params: dict[str, Any]
    device: str
    timing_method: str
    commit: str
    verdict: str
    reason: str | None = None
    before_us: float | None = None
    after_us: float | None = None
    ratio: float | None = None
    ratio_low: float | None = None
    ratio_high: float | None = None
    rounds: int = 0
    before_host_us: float | None = None
    after_host_us: float | None = None


class Older(NamedTuple):
    revision: Revision
    provider_name: str
    providers: dict[str | None, list[LoadedProvider]]
    """By stage."""


@contextmanager
def older_side(plugin: LoadedPlugin, provider_name: str, ref: str) -> Iterator[Older]:
    """From the checkout of the plugin, or of the provider if another file or package adds it."""
    added = plugin.added.get(provider_name)
    entry = added or plugin.entry
    assert entry
    with tempfile.TemporaryDirectory() as folder:
        revision = Revision(entry, ref, Path(folder))
        try:
            found = revision.load()
            stages: dict[str | None, Stage[Any]] = (
                {
                    None: dataclasses.replace(
                        plugin.spec, providers={**plugin.spec.providers, provider_name: found}
                    )
                }
                if added
                else LoadedPlugin(plugin.name, found).stages
            )
        except (Exception, SystemExit) as error:
            cause = str(error) if isinstance(error, InputError | ImportError) else one_line(error)
            raise InputError(f"{entry.name} does not load at {ref}: {cause}") from error
        providers = {name: load_providers(stage, [provider_name]) for name, stage in stages.items()}
        olds = [old.spec for each in providers.values() for old in each]
        news = [(new.spec.run, new.spec.prepare) for new in plugin.providers([provider_name])]
        if olds and all((old.run, old.prepare) in news for old in olds):
            raise InputError(
                f"{provider_name} is defined outside {entry.name}'s checkout, so it has no older side"
            )
        yield Older(revision, provider_name, providers)


def race_case(
    plugin: LoadedPlugin, older: Older, case: Any, settings: Settings, threshold: float, report: Report
) -> Iterator[Change]:
    """Both sides get the working tree's inputs, and meet its reference."""
    for stage_name, stage in plugin.stages.items():
        for new in load_providers(stage, [older.provider_name]):
            olds = [old for old in older.providers.get(stage_name, ()) if old.path == new.path]
            forget_compiled([new])
            for mode in (mode for mode in modes_of(stage) if not settings.modes or mode in settings.modes):
                race = Race(stage, case, mode, [*olds, new], settings.device)
                _run(plugin, race, older.revision, olds, settings, report)
                yield Change(
                    kernel=plugin.name,
                    stage=stage_name,
                    provider=new.label,
                    mode=mode,
                    params=dataclasses.asdict(case),
                    device=environment.device_name(settings.device),
                    timing_method=method_for(settings),
                    commit=older.revision.commit,
                    **_judge(race.states[0] if olds else None, race.states[-1], threshold),
                )


def _run(
    plugin: LoadedPlugin,
    race: Race,
    revision: Revision,
    olds: Sequence[LoadedProvider],
    settings: Settings,
    report: Report,
) -> None:
    race.around = lambda provider: (
        revision.active() if any(provider is old for old in olds) else nullcontext()
    )
    with guarded(plugin, race):
        race.run(clock_for(settings), settings.seed, report, paired.is_settled)


def _judge(old: ProviderState | None, new: ProviderState, threshold: float) -> dict[str, Any]:
    if new.status in FAULTS or (old and old.status == "ok" and new.status != "ok"):
        both_too_large = old and old.status == new.status == "oom"
        return {"verdict": "absent" if both_too_large else "broken", "reason": f"{new.status}: {new.reason}"}
    if new.status != "ok":
        return {"verdict": "absent", "reason": f"{new.status}: {new.reason}"}
    if not old or old.status != "ok":
        # Only a wrong result is the revision's own fault. A crash may come from inputs that it did not know.
        verdict = "fixed" if old and old.status == "wrong" else "new"
        return {"verdict": verdict, "reason": f"before, {old.status}: {old.reason}" if old else "it is new"}
    assert old.sampler and new.sampler
    ratio = paired.ratio_of(old.sampler, new.sampler)
    return {
        "verdict": ratio.verdict(threshold),
        "before_us": old.sampler.median_us,
        "after_us": new.sampler.median_us,
        "ratio": ratio.value,
        "ratio_low": ratio.low,
        "ratio_high": ratio.high,
        "rounds": len(new.sampler.all_readings),
        "before_host_us": old.sampler.host_us,
        "after_host_us": new.sampler.host_us,
    }
