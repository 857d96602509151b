"""What a KERNEL or a provider on the command line names. It needs no torch, so a typo is answered at once."""

import hashlib
import importlib.util
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from kcli.core.errors import InputError, match_name
from kcli.core.spelling import split_list

GROUP = "kcli.plugins"
PROVIDER_GROUP = "kcli.providers"

script_folders: set[str] = set()
"""Those that loading a file has put on the path. A new process must not start with them."""


@dataclass(frozen=True)
class FileEntry:
    """Stands in for the entry point of a file that is not installed."""

    path: Path
    attr: str

    @property
    def value(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        """With its suffix, so that its rows never mix with an installed kernel's."""
        return self.path.relative_to(self._root).as_posix()

    @property
    def module(self) -> str:
        """The name that a program beside it would import, unless that is another module's."""
        parts = self.path.relative_to(self._root).with_suffix("").parts
        name = ".".join(parts).removesuffix(".__init__")
        with suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(name) if all(map(str.isidentifier, parts)) else None
            if spec and spec.origin and Path(spec.origin).resolve() == self.path:
                return name
        return re.sub(r"\W", "_", self.path.stem) + "_" + hashlib.sha256(bytes(self.path)).hexdigest()[:8]

    def load(self) -> Any:
        if str(self._root) not in sys.path:
            sys.path.insert(0, str(self._root))  # as Python does for a script
            script_folders.add(str(self._root))
        importlib.invalidate_caches()
        if (name := self.module) not in sys.modules:
            spec = importlib.util.spec_from_file_location(name, self.path)
            assert spec and spec.loader
            sys.modules[name] = importlib.util.module_from_spec(spec)
            try:
                spec.loader.exec_module(sys.modules[name])
            except BaseException:
                del sys.modules[name]
                raise
        if not hasattr(sys.modules[name], self.attr):
            raise InputError(f"it defines no `{self.attr}`")
        return getattr(sys.modules[name], self.attr)

    @property
    def _root(self) -> Path:
        return next(folder for folder in self.path.parents if not (folder / "__init__.py").exists())


Entry = EntryPoint | FileEntry


def installed() -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in sorted(entry_points(group=GROUP), key=lambda entry: entry.name)}


def added_providers() -> list[EntryPoint]:
    return sorted(entry_points(group=PROVIDER_GROUP), key=lambda entry: entry.name)


def is_file_name(text: str) -> bool:
    return text.strip().endswith(".py")


def find_plugin(text: str) -> Entry:
    if is_file_name(text):
        return file_entry(text, "plugin")
    entries = installed()
    try:
        return entries[match_name("kernel", text, entries)]
    except InputError as error:
        if Path(f"{text[:200]}.py").is_file():
            raise InputError(f"unknown kernel {text!r}: did you mean the file {text}.py?") from error
        raise


def file_entry(text: str, attribute: str) -> FileEntry:
    path = Path(text.strip()).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"there is no file {text!r}")
    return FileEntry(path, attribute)


def split_providers(typed: Sequence[str] | None) -> tuple[list[str], list[str]]:
    """The names in --provider, and the files."""
    texts = typed or ()
    pieces = [p for t in texts for p in ([t] if is_file_name(t) and Path(t).is_file() else split_list(t))]
    return [p for p in pieces if not is_file_name(p)], list(dict.fromkeys(filter(is_file_name, pieces)))
