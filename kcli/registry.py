"""Finding plugins by their entry points."""

from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from kcli.api import Plugin, Stage
from kcli.cases import case_fields
from kcli.errors import InputError, match_name, one_line

GROUP = "kcli.plugins"


class BrokenPlugin(InputError):
    pass


@dataclass(frozen=True)
class Kernel:
    name: str
    plugin: Plugin[Any]

    @property
    def stages(self) -> dict[str | None, Stage[Any]]:
        """The main operation, under None, and then its pieces."""
        stages: dict[str | None, Stage[Any]] = {None: self.plugin}
        return stages | {name: stage for name, stage in self.plugin.stages.items()}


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
    return Kernel(entry.name, plugin)


def load_all() -> tuple[list[Kernel], dict[str, str]]:
    """The kernels that load, and by name why the others do not."""
    kernels, broken = [], {}
    for name in installed():
        try:
            kernels.append(load(name))
        except BrokenPlugin as error:
            broken[name] = str(error)
    return kernels, broken
