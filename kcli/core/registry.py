"""Loading plugins, and the providers that other packages and files add to them."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import torch

from kcli.api import Plugin, Provider, ProviderLike, Stage
from kcli.core import entry_points
from kcli.core.cases import case_fields
from kcli.core.entry_points import Entry, FileEntry
from kcli.core.errors import InputError, match_name, one_line, plain_spelling
from kcli.core.fingerprint import fingerprint
from kcli.core.providers import LoadedProvider, load_providers
from kcli.core.statuses import OWN_ROLES

StageT = TypeVar("StageT", bound=Stage[Any])


class BrokenPlugin(InputError):
    pass


class Source(NamedTuple):
    """What `load` needs to give the same plugin in another process."""

    kernel: str
    provider_files: Sequence[str] = ()


@dataclass(frozen=True)
class LoadedPlugin:
    """A `Plugin` under its entry point's name, which is the KERNEL of the command line."""

    name: str
    spec: Plugin[Any]
    entry: Entry | None = None
    added: Mapping[str, Entry] = field(default_factory=dict)
    """Where the providers that others add come from, by their names."""
    left_out: Mapping[str, str] = field(default_factory=dict)
    """Why an added provider was left out, by its name."""

    @property
    def source(self) -> Source:
        files = [entry.value for entry in self.added.values() if isinstance(entry, FileEntry)]
        return Source(self.entry.value if isinstance(self.entry, FileEntry) else self.name, files)

    def typed(self, provider_name: str) -> str:
        """What --provider takes for it."""
        return entry.value if isinstance(entry := self.added.get(provider_name), FileEntry) else provider_name

    @property
    def stages(self) -> dict[str | None, Stage[Any]]:
        """The main operation, under None, and then its named stages."""
        stages: dict[str | None, Stage[Any]] = {None: self.spec}
        return stages | {name: stage for name, stage in self.spec.stages.items()}

    def providers(self, names: Sequence[str] = ()) -> list[LoadedProvider]:
        """The providers of all its stages."""
        return [provider for stage in self.stages.values() for provider in load_providers(stage, names)]

    def tuned(self, device: torch.device) -> str | None:
        """A hash of the stored winners that its kernel may take, if there are any."""
        if not self.spec.space:
            return None
        from kcli.core.configs import winners_hash  # which imports the kernels

        return winners_hash(self.spec, device)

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
        module = getattr(self.entry, "module", self.spec.case.__module__)
        roots = {module, *homes, *(entry.module for entry in self.added.values())}
        return fingerprint(roots - {""}, libraries)


def load(name: str, provider_files: Sequence[str] = ()) -> LoadedPlugin:
    """`name` is an installed kernel's, or a file's."""
    entry = entry_points.find_plugin(name)
    try:
        spec = entry.load()
        if not isinstance(spec, Plugin):
            raise TypeError(f"it is a {type(spec).__name__}, not a kcli.api.Plugin")
        case_fields(spec.case)
    except (Exception, SystemExit) as error:
        raise BrokenPlugin(f"plugin {entry.name} ({entry.value}) failed to load: {_cause(error)}") from error
    plugin = LoadedPlugin(entry.name, spec, entry)
    for added in entry_points.added_providers():
        if plain_spelling(_owner(added)) == plain_spelling(plugin.name):
            plugin = _with_provider(plugin, added)
    for file in (entry_points.file_entry(text, "provider") for text in provider_files):
        try:
            spec = _joined(plugin.spec, file.name, file.load())
        except (Exception, SystemExit) as error:
            raise InputError(f"provider {file.value} failed to load: {_cause(error)}") from error
        plugin = replace(plugin, spec=spec, added={**plugin.added, file.name: file})
    return plugin


def _cause(error: BaseException) -> str:
    return str(error) if isinstance(error, InputError) else one_line(error)


def load_all() -> tuple[list[LoadedPlugin], dict[str, str]]:
    """The plugins that load, and the error of each other one by its name."""
    plugins, broken = [], {}
    for name in entry_points.installed():
        try:
            plugins.append(load(name))
        except BrokenPlugin as error:
            broken[name] = str(error)
    return plugins, broken


def stray_providers() -> dict[str, str]:
    """By entry point, why an added provider belongs to no installed kernel."""
    strays = {}
    for entry in entry_points.added_providers():
        try:
            match_name("kernel", _owner(entry), entry_points.installed())
        except InputError as error:
            strays[entry.name] = f"provider {entry.name} ({entry.value}) was left out: {error}"
    return strays


def _owner(entry: Entry) -> str:
    return entry.name.partition(".")[0]


def _with_provider(plugin: LoadedPlugin, entry: Entry) -> LoadedPlugin:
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
    return replace(plugin, spec=spec, added={**plugin.added, path: entry})


def _joined(stage: StageT, name: str, provider: ProviderLike) -> StageT:
    """The provider goes last, which makes it a peer. It never replaces another."""
    if plain_spelling(name) in map(plain_spelling, stage.providers):
        raise ValueError(f"there is already a provider named {name}")
    paths = list(provider.values()) if isinstance(provider, Mapping) else [provider]
    if not paths or not all(isinstance(path, Provider) or callable(path) for path in paths):
        raise TypeError("it is not a function, a kcli.api.Provider or a dict of them")
    return replace(stage, providers={**stage.providers, name: provider})
