"""A hash of the source behind a kernel's results: some modules, and all that they import but libraries."""

import ast
import hashlib
import importlib.util
import sys
from collections.abc import Collection, Iterator
from pathlib import Path


def fingerprint(roots: Collection[str], libraries: Collection[str]) -> str:
    """Libraries, named or installed, are left out: their versions stand for them."""
    packages = {root.partition(".")[0] for root in roots}

    def is_own(package: str) -> bool:
        if package in libraries or package in sys.stdlib_module_names:
            return False
        return package in packages or not {"site-packages", "dist-packages"} & set(_location(package).parts)

    sources: dict[str, bytes] = {}
    waiting = set(roots)
    while waiting:
        name = waiting.pop()
        if name in sources or not is_own(name.partition(".")[0]) or not (path := _location(name)).is_file():
            continue
        sources[name] = path.read_bytes()
        if path.suffix == ".py":
            package = name if path.stem == "__init__" else name.rpartition(".")[0]
            waiting |= set(_imports(sources[name], package))
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:16]


def _location(module: str) -> Path:
    """Its file, or a namespace package's folder; an empty path if it has neither."""
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        spec = None
    return Path((spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), ""))) or "")


def _imports(source: bytes, package: str) -> Iterator[str]:
    """Read from the text, so that imports inside functions, and of constants, count too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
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
