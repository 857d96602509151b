"""Finding plugins by their entry points."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from kcli.api import Plugin, Stage
from kcli.cases import case_fields
from kcli.contenders import Contender, contenders
from kcli.errors import InputError, match_name, one_line
from kcli.fingerprint import fingerprint

GROUP = "kcli.plugins"


class BrokenPlugin(InputError):
    pass


@dataclass(frozen=True)
class Kernel:
    name: str
    plugin: Plugin[Any]
    module: str | None = None
    """The one that its entry point names."""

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
        """Changes whenever the source of the plugin, or of the kernel under test, does."""
        entrants = self.entrants()
        tested = [contender.provider.run for contender in entrants if contender.role == "kernel"]
        homes = {getattr(getattr(run, "func", run), "__module__", None) or "" for run in tested}
        libraries = {"torch", "triton", *(c.provider.requires or "" for c in entrants if c.role != "kernel")}
        return fingerprint({self.module or self.plugin.case.__module__, *homes} - {""}, libraries)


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
    return Kernel(entry.name, plugin, getattr(entry, "module", None))


def load_all() -> tuple[list[Kernel], dict[str, str]]:
    """The kernels that load, and by name why the others do not."""
    kernels, broken = [], {}
    for name in installed():
        try:
            kernels.append(load(name))
        except BrokenPlugin as error:
            broken[name] = str(error)
    return kernels, broken
