"""A hash of the source behind a kernel's results: some modules, and all that they import but libraries."""

import ast
import functools
import hashlib
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import NamedTuple


class _Location(NamedTuple):
    file: Path | None
    folders: list[Path]
    """Where a package's modules are."""


def fingerprint(roots: Collection[str], libraries: Collection[str]) -> str:
    """Libraries, named or installed, are left out: their versions stand for them."""
    packages = {root.partition(".")[0] for root in roots}

    @functools.cache
    def is_own(package: str) -> bool:
        if package in libraries or package in sys.stdlib_module_names:
            return False
        return package in packages or not _is_installed(package)

    sources: dict[str, bytes] = {}
    waiting = set(roots)
    while waiting:
        name = waiting.pop()
        if name in sources or not is_own(name.partition(".")[0]) or not (path := _locate(name).file):
            continue
        sources[name] = path.read_bytes()
        if path.suffix == ".py":
            package = name if path.stem == "__init__" else name.rpartition(".")[0]
            with suppress(SyntaxError, ImportError):  # it is for Python to report, if it is ever imported
                waiting |= set(_imports(sources[name], package))
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:16]


def _is_installed(package: str) -> bool:
    """Whether it lies where an installer keeps its records, and not in a checkout."""
    file, folders = _locate(package)
    return any(any(path.parent.glob("*.dist-info/RECORD")) for path in folders or filter(None, [file]))


def _locate(module: str) -> _Location:
    """Without importing its parents, which may be slow, or change PyTorch's settings."""
    parent, _, name = module.rpartition(".")
    if parent and module not in sys.modules:
        places = [folder / name for folder in _locate(parent).folders]
        files = [file for place in places for file in (place / "__init__.py", place.with_suffix(".py"))]
        return _Location(next(filter(Path.is_file, files), None), list(filter(Path.is_dir, places)))
    spec = getattr(sys.modules[module], "__spec__", None) if module in sys.modules else find_spec(module)
    if not spec:
        return _Location(None, [])
    file = Path(spec.origin or "")
    return _Location(file if file.is_file() else None, list(map(Path, spec.submodule_search_locations or ())))


def _imports(source: bytes, package: str) -> Iterator[str]:
    """Read from the text, so that imports inside functions, and of constants, count too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            module = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield from _homes(module, alias.name)


def _homes(module: str, name: str) -> list[str]:
    """For `from module import name`. Taking one thing from a package does not depend on all of it."""
    loaded = sys.modules.get(module)
    if hasattr(loaded, "__path__"):
        if f"{module}.{name}" in sys.modules:
            return [f"{module}.{name}"]
        if (home := getattr(vars(loaded).get(name), "__module__", None) or "").startswith(f"{module}."):
            return [home]
    return [module, f"{module}.{name}"]
