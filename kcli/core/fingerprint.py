"""A hash of some modules, all that they import but libraries, and their data."""

import ast
import functools
import hashlib
import os
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any, NamedTuple

_MADE_FOLDERS = ("__pycache__", "build", "results")
_NOT_DATA = (".py", ".pyc", ".o", ".log", ".out", ".tmp")
# Outside a package only these count, since a program also names the files that it writes.
_SOURCE_OR_DATA = re.compile(
    r"[^\0]+\.(c|cc|cpp|cuh?|h|hpp|ptx|cubin|so|json|ya?ml|toml|csv|pth?|np[yz]|safetensors)"
)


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
    named: set[Path] = set()
    waiting = set(roots)
    while waiting:
        name = waiting.pop()
        if name in sources or not is_own(name.partition(".")[0]) or not (path := _locate(name).file):
            continue
        sources[name] = path.read_bytes()
        if path.suffix == ".py":
            package = name if path.stem == "__init__" else name.rpartition(".")[0]
            with suppress(SyntaxError, ImportError):  # it is for Python to report, if it is ever imported
                nodes = _nodes(sources[name])
                named |= set(_named_files(nodes, path.parent))
                waiting |= set(_imports(nodes, package))
    folders = [
        folder for name in {name.partition(".")[0] for name in sources} for folder in _locate(name).folders
    ]
    data = sorted(map(_digest, named.union(*map(_data_files, folders))))
    return hashlib.sha256(repr((sorted(sources.items()), data)).encode()).hexdigest()[:16]


@functools.cache  # kernels share most of their modules
def _nodes(source: bytes) -> list[ast.AST]:
    return [
        node
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Import | ast.ImportFrom | ast.Constant)
    ]


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return f"{path.name} {hashlib.file_digest(file, 'sha256').hexdigest()[:16]}"


def _data_files(folder: Path) -> Iterator[Path]:
    """All of a package but its Python, and what building or running it leaves there."""
    for path in folder.iterdir():
        if path.name.startswith(".") or path.name in _MADE_FOLDERS:
            continue
        if path.suffix not in _NOT_DATA and _is_readable(path):
            yield path
        elif path.is_dir() and not path.is_symlink():
            yield from _data_files(path)


def _named_files(nodes: list[ast.AST], folder: Path) -> Iterator[Path]:
    """Those that a string in the source leads to, such as "../csrc/kernel.cu"."""
    texts = (node.value for node in nodes if isinstance(node, ast.Constant))
    paths = (folder / text for text in texts if isinstance(text, str) and _SOURCE_OR_DATA.fullmatch(text))
    return (path.resolve() for path in paths if _is_readable(path))


def _is_readable(path: Path) -> bool:
    """`os.access` comes first, since it takes text that is too long for a name."""
    return os.access(path, os.R_OK) and path.is_file()


def input_files(params: Mapping[str, Any]) -> dict[str, str]:
    """By field, the size and age of each file that a case names. Such files can be too large to hash."""
    stamps = {}
    for name, value in params.items():
        # Unlike `Path.expanduser`, this takes any text that begins with ~.
        if isinstance(value, str) and _is_readable(path := Path(os.path.expanduser(value))):  # noqa: PTH111
            stamps[name] = f"{path.stat().st_size} {path.stat().st_mtime_ns}"
    return stamps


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


def _imports(nodes: list[ast.AST], package: str) -> Iterator[str]:
    """Read from the text, so that imports inside functions, and of constants, count too."""
    for node in nodes:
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
