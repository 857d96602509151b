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
from kcli.core.providers import Contender, contenders

GROUP = "kcli.plugins"
PROVIDER_GROUP = "kcli.providers"

StageT = TypeVar("StageT", bound=Stage[Any])


class BrokenPlugin(InputError):
    pass


@dataclass(frozen=True)
class Kernel:
    name: str
    plugin: Plugin[Any]
    module: str | None = None
    """The one that its entry point names."""
    added_modules: tuple[str, ...] = ()
    """Those of the providers that other packages add."""
    left_out: Mapping[str, str] = field(default_factory=dict)
    """By name, why other such providers could not be added."""

    @property
    def stages(self) -> dict[str | None, Stage[Any]]:
        """The main operation, under None, and then its pieces."""
        stages: dict[str | None, Stage[Any]] = {None: self.plugin}
        return stages | {name: stage for name, stage in self.plugin.stages.items()}

    def entrants(self, names: Sequence[str] = ()) -> list[Contender]:
        """The contenders of all its stages."""
        return [contender for stage in self.stages.values() for contender in contenders(stage, names)]

    @functools.cached_property
    def code(self) -> str:
        """Changes whenever the source of the plugin, the kernel under test or an added provider does."""
        entrants = self.entrants()
        tested = [contender.provider.run for contender in entrants if contender.role == "kernel"]
        homes = {getattr(getattr(run, "func", run), "__module__", None) or "" for run in tested}
        libraries = {"torch", "triton", *(c.provider.requires or "" for c in entrants if c.role != "kernel")}
        roots = {self.module or self.plugin.case.__module__, *homes, *self.added_modules}
        return fingerprint(roots - {""}, libraries)


def installed() -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in sorted(entry_points(group=GROUP), key=lambda entry: entry.name)}


def load(name: str) -> Kernel:
    entries = installed()
    entry = entries[match_name("kernel", name, entries)]
    try:
        plugin = entry.load()
        if not isinstance(plugin, Plugin):
            raise TypeError(f"it is a {type(plugin).__name__}, not a kcli.api.Plugin")
        case_fields(plugin.case)
    except (Exception, SystemExit) as error:
        raise BrokenPlugin(
            f"plugin {entry.name} ({entry.value}) failed to load: {one_line(error)}"
        ) from error
    kernel = Kernel(entry.name, plugin, getattr(entry, "module", None))
    for added in _added_providers():
        if plain_spelling(_owner(added)) == plain_spelling(kernel.name):
            kernel = _with_provider(kernel, added)
    return kernel


def load_all() -> tuple[list[Kernel], dict[str, str]]:
    """The kernels that load, and by name why the others do not."""
    kernels, broken = [], {}
    for name in installed():
        try:
            kernels.append(load(name))
        except BrokenPlugin as error:
            broken[name] = str(error)
    return kernels, broken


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


def _with_provider(kernel: Kernel, entry: EntryPoint) -> Kernel:
    """One that cannot be added leaves the kernel usable."""
    path = entry.name.partition(".")[2]
    stage_name, _, name = path.rpartition(".")
    try:
        if not name:
            raise ValueError("its name must be KERNEL.PROVIDER or KERNEL.STAGE.PROVIDER")
        stages = kernel.plugin.stages
        if stage_name:
            stage_name = match_name("stage", stage_name, stages)
            plugin = replace(
                kernel.plugin, stages={**stages, stage_name: _joined(stages[stage_name], name, entry.load())}
            )
        else:
            plugin = _joined(kernel.plugin, name, entry.load())
    except (Exception, SystemExit) as error:
        reason = f"provider {entry.name} ({entry.value}) was left out: {one_line(error)}"
        return replace(kernel, left_out={**kernel.left_out, path: reason})
    return replace(kernel, plugin=plugin, added_modules=(*kernel.added_modules, entry.module))


def _joined(stage: StageT, name: str, provider: ProviderLike) -> StageT:
    """Last, so that it is a peer, and never in place of another."""
    if plain_spelling(name) in map(plain_spelling, stage.providers):
        raise ValueError(f"there is already a provider named {name}")
    paths = list(provider.values()) if isinstance(provider, Mapping) else [provider]
    if not paths or not all(isinstance(path, Provider) or callable(path) for path in paths):
        raise TypeError("it is not a function, a kcli.api.Provider or a dict of them")
    return replace(stage, providers={**stage.providers, name: provider})
