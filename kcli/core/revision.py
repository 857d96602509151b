"""A git revision of a plugin's checkout, imported beside the working tree's modules.

Both must be in one process, since the gap between launches differs from one process to the next.
"""

import importlib.util
import inspect
import os
import re
import shutil
import subprocess
import sys
import tomllib
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from kcli.core.entry_points import Entry
from kcli.core.errors import InputError

# Of kcli itself only these have an older side, since one toolkit judges both.
_RACED_PACKAGES = ("kernels", "references", "plugins")
_REGISTRATION = re.compile(rb"""(?:custom_op|triton_op|define)\(\s*f?["'](\w+)::|Library\(\s*["'](\w+)["']""")


class Revision:
    def __init__(self, entry: Entry, ref: str, folder: Path) -> None:
        """Writes the revision's files into `folder`. The checkout and its index stay as they are."""
        self._entry, self._module, self.ref = entry, entry.module, ref
        home = Path(inspect.getfile(sys.modules[self._module])).resolve()
        if not shutil.which("git"):
            raise InputError("--against needs git")
        top = None if _is_installed(home) else _git(home.parent, "rev-parse", "--show-toplevel")
        if not top:
            raise InputError(
                f"--against needs a git checkout, and {home} is not in one: "
                "install a clone with pip install -e"
            )
        self._root, self._tree = Path(top).resolve(), folder.resolve() / "tree"
        commit = _git(self._root, "rev-parse", "--short", "--verify", "--end-of-options", f"{ref}^{{commit}}")
        if not commit:
            raise InputError(f"--against is {ref!r}, which is no revision of {self._root}")
        self.commit = commit
        for step in (["read-tree", commit], ["checkout-index", "--all", f"--prefix={self._tree}/"]):
            if _git(self._root, *step, GIT_INDEX_FILE=str(folder.resolve() / "index")) is None:
                raise InputError(f"git cannot write out {ref}")
        self._suffix = f"_{uuid.uuid4().hex[:8]}"
        self._rename_operations()
        self._modules: dict[str, ModuleType] = {}
        self._current: dict[str, ModuleType] = {}
        self._shared: set[str] = set()

    def load(self) -> Any:
        """What the entry names in this revision."""
        module, attribute = self._moved_entry() or (self._module, self._entry.attr)
        with self.active(), self._guarding_operations():
            found: Any = importlib.import_module(module)
            for name in filter(None, (attribute or "").split(".")):
                found = getattr(found, name)
        return found

    @contextmanager
    def active(self) -> Iterator[None]:
        """Inside it, imports of the checkout's modules give this revision's, also those within functions."""
        self._adopt_imports(self._current)
        _swap(self._current, self._modules)
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            self._adopt_imports(self._modules)
            _swap(self._modules, self._current)

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if path and Path(next(iter(path))).is_relative_to(self._tree):
            if spec := PathFinder.find_spec(name, path):
                return spec
            raise ModuleNotFoundError(f"{self.ref} has no module {name}", name=name)
        others = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        spec = self._current[name].__spec__ if name in self._current else next(filter(None, others), None)
        if not spec:  # it may have been deleted since
            folders = [Path(folder).resolve() for folder in path or sys.path]
            return PathFinder.find_spec(
                name, [str(self._older(f)) for f in folders if self._is_in_checkout(f)]
            )
        if not self._is_own(name, spec):
            return None
        file = self._older(Path(spec.origin or "").resolve())
        if not file.exists():
            raise ModuleNotFoundError(f"{self.ref} has no {file.relative_to(self._tree)}", name=name)
        return importlib.util.spec_from_file_location(name, file)

    def _adopt_imports(self, side: dict[str, ModuleType]) -> None:
        for name in sys.modules.keys() - self._shared - side.keys():
            if self._is_own(name, sys.modules[name]):
                side[name] = sys.modules[name]
            else:
                self._shared.add(name)

    def _is_own(self, name: str, module_or_spec: object) -> bool:
        top, _, rest = name.partition(".")
        if top == "__main__" or (top == "kcli" and rest.partition(".")[0] not in _RACED_PACKAGES):
            return False
        fields = getattr(module_or_spec, "__dict__", {})  # a lazy module would import on any attribute
        if not isinstance(file := fields.get("__file__") or fields.get("origin"), str):
            return False
        path = Path(file)
        return path.is_absolute() and (path.is_relative_to(self._tree) or self._is_in_checkout(path))

    def _is_in_checkout(self, path: Path) -> bool:
        return not _is_installed(path) and path.resolve().is_relative_to(self._root)

    def _older(self, path: Path) -> Path:
        return self._tree / path.relative_to(self._root)

    def _moved_entry(self) -> tuple[str, str] | None:
        for file in self._tree.rglob("pyproject.toml"):
            with suppress(KeyError, AttributeError, ValueError):
                groups = tomllib.loads(file.read_text())["project"]["entry-points"]
                module, _, attribute = groups[self._entry.group][self._entry.name].partition(":")  # type: ignore[union-attr]
                return module, attribute
        return None

    def _rename_operations(self) -> None:
        """A torch operation has one definition in a process, so both sides would run the same."""
        sources = {file: file.read_bytes() for file in self._tree.rglob("*.py") if not file.is_symlink()}
        found = {a or b for source in sources.values() for a, b in _REGISTRATION.findall(source)} - {b"aten"}
        if not found:
            return
        names = b"|".join(found)
        uses = re.compile(rb"""["'](?:%s)(?=::)|(?:\bops\.|Library\(\s*["'])(?:%s)\b""" % (names, names))
        for file, source in sources.items():
            file.write_bytes(uses.sub(rb"\g<0>" + self._suffix.encode(), source))

    @contextmanager
    def _guarding_operations(self) -> Iterator[None]:
        create, library = torch.library.Library.__init__, Path(torch.__file__).parent

        def guarded(this: Any, namespace: str, *args: Any, **kwargs: Any) -> None:
            files = (Path(frame.filename) for frame in inspect.stack(0)[1:])
            caller = next(file for file in files if not file.is_relative_to(library))
            if caller.is_relative_to(self._tree) and not namespace.endswith(self._suffix):
                raise InputError(
                    f"{caller.name} registers torch operations in {namespace}, which both sides would share: "
                    f'spell that name out where they are defined, as in "{namespace}::my_op"'
                )
            create(this, namespace, *args, **kwargs)

        with mock.patch.object(torch.library.Library, "__init__", guarded):
            yield


def _swap(leaving: dict[str, ModuleType], coming: dict[str, ModuleType]) -> None:
    """A parent that both sides share also holds its child as an attribute."""
    for name in leaving:
        sys.modules.pop(name, None)
    for name in leaving.keys() | coming.keys():
        parent, _, child = name.rpartition(".")
        if parent in sys.modules:
            vars(sys.modules[parent]).pop(child, None)
            vars(sys.modules[parent]).update({child: coming[name]} if name in coming else {})
    sys.modules.update(coming)


def _is_installed(path: Path) -> bool:
    return "site-packages" in path.parts or "dist-packages" in path.parts


def _git(folder: Path, *words: str, **variables: str) -> str | None:
    answer = subprocess.run(
        ["git", "-C", folder, *words], capture_output=True, text=True, check=False, env=os.environ | variables
    )
    return None if answer.returncode else answer.stdout.strip()
