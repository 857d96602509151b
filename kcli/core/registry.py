"""Finding plugins, and the providers that other packages add to them, by their entry points."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import EntryPoint, entry_points
from typing import Any, TypeVar

from kcli.api import Plugin, Provider, ProviderLike, Stage
from kcli.core.cases import case_fields
from kcli.core.errors import InputError, match_name, one_line, plain_spelling
from kcli.core.fingerprint import fingerprint
from kcli.core.providers import LoadedProvider, load_providers
from kcli.core.statuses import OWN_ROLES

GROUP = "kcli.plugins"
PROVIDER_GROUP = "kcli.providers"

StageT = TypeVar("StageT", bound=Stage[Any])


class BrokenPlugin(InputError):
    pass


@dataclass(frozen=True)
class LoadedPlugin:
    """A `Plugin` under its entry point's name, which is the KERNEL of the command line."""

    name: str
    spec: Plugin[Any]
    module: str | None = None
    """The module that its entry point names."""
    added_modules: tuple[str, ...] = ()
    """The modules of providers that other packages add."""
    left_out: Mapping[str, str] = field(default_factory=dict)
    """Why an added provider was left out, by its name."""

    @property
    def stages(self) -> dict[str | None, Stage[Any]]:
        """The main operation, under None, and then its named stages."""
        stages: dict[str | None, Stage[Any]] = {None: self.spec}
        return stages | {name: stage for name, stage in self.spec.stages.items()}

    def providers(self, names: Sequence[str] = ()) -> list[LoadedProvider]:
        """The providers of all its stages."""
        return [provider for stage in self.stages.values() for provider in load_providers(stage, names)]

    @functools.cached_property
    def code(self) -> str:
        """Changes whenever the source of the plugin, the kernel under test or an added provider does."""
        providers = self.providers()
        tested = [provider.spec.run for provider in providers if provider.role in OWN_ROLES]
        homes = {getattr(getattr(run, "func", run), "__module__", None) or "" for run in tested}
        libraries = {
            "torch",
            "triton",
            *(p.spec.requires or "" for p in providers if p.role not in OWN_ROLES),
        }
        roots = {self.module or self.spec.case.__module__, *homes, *self.added_modules}
        return fingerprint(roots - {""}, libraries)


def installed() -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in sorted(entry_points(group=GROUP), key=lambda entry: entry.name)}


def load(name: str) -> LoadedPlugin:
    entries = installed()
    entry = entries[match_name("kernel", name, entries)]
    try:
        spec = entry.load()
        if not isinstance(spec, Plugin):
            raise TypeError(f"it is a {type(spec).__name__}, not a kcli.api.Plugin")
        case_fields(spec.case)
    except (Exception, SystemExit) as error:
        raise BrokenPlugin(
            f"plugin {entry.name} ({entry.value}) failed to load: {one_line(error)}"
        ) from error
    plugin = LoadedPlugin(entry.name, spec, getattr(entry, "module", None))
    for added in _added_providers():
        if plain_spelling(_owner(added)) == plain_spelling(plugin.name):
            plugin = _with_provider(plugin, added)
    return plugin


def load_all() -> tuple[list[LoadedPlugin], dict[str, str]]:
    """The plugins that load, and the error of each other one by its name."""
    plugins, broken = [], {}
    for name in installed():
        try:
            plugins.append(load(name))
        except BrokenPlugin as error:
            broken[name] = str(error)
    return plugins, broken


def stray_providers() -> dict[str, str]:
    """By entry point, why an added provider belongs to no installed kernel."""
    strays = {}
    for entry in _added_providers():
        try:
            match_name("kernel", _owner(entry), installed())
        except InputError as error:
            strays[entry.name] = f"provider {entry.name} ({entry.value}) was left out: {error}"
    return strays


def _added_providers() -> list[EntryPoint]:
    return sorted(entry_points(group=PROVIDER_GROUP), key=lambda entry: entry.name)


def _owner(entry: EntryPoint) -> str:
    return entry.name.partition(".")[0]


def _with_provider(plugin: LoadedPlugin, entry: EntryPoint) -> LoadedPlugin:
    """A provider that cannot be added is left out, and the plugin stays usable."""
    path = entry.name.partition(".")[2]
    stage_name, _, name = path.rpartition(".")
    try:
        if not name:
            raise ValueError("its name must be KERNEL.PROVIDER or KERNEL.STAGE.PROVIDER")
        stages = plugin.spec.stages
        if stage_name:
            stage_name = match_name("stage", stage_name, stages)
            spec = replace(
                plugin.spec, stages={**stages, stage_name: _joined(stages[stage_name], name, entry.load())}
            )
        else:
            spec = _joined(plugin.spec, name, entry.load())
    except (Exception, SystemExit) as error:
        reason = f"provider {entry.name} ({entry.value}) was left out: {one_line(error)}"
        return replace(plugin, left_out={**plugin.left_out, path: reason})
    return replace(plugin, spec=spec, added_modules=(*plugin.added_modules, entry.module))


def _joined(stage: StageT, name: str, provider: ProviderLike) -> StageT:
    """The provider goes last, which makes it a peer. It never replaces another."""
    if plain_spelling(name) in map(plain_spelling, stage.providers):
        raise ValueError(f"there is already a provider named {name}")
    paths = list(provider.values()) if isinstance(provider, Mapping) else [provider]
    if not paths or not all(isinstance(path, Provider) or callable(path) for path in paths):
        raise TypeError("it is not a function, a kcli.api.Provider or a dict of them")
    return replace(stage, providers={**stage.providers, name: provider})
