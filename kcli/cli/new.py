"""`kcli new`."""

import keyword
import re
import shutil
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from string import Template
from typing import Annotated

import typer

from kcli.cli import options
from kcli.core.errors import InputError, plain_spelling
from kcli.core.files import write_file

_STARTER = Path(__file__).with_name("starter")
_LONGEST_NAME = 40


def new(
    name: Annotated[str, typer.Argument(metavar="NAME", help="Of the folder, the package and the kernel.")],
    debug: options.Debug = False,
) -> None:
    """Start a package for your own kernel, in ./NAME."""
    folder, kernel = Path(name.strip()), plain_spelling(name)
    module = kernel.replace("-", "_")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*", name.strip()):
        raise InputError(
            f"NAME is {name!r}, but must be like my-kernel: a letter first, "
            "then letters and digits (ASCII), with single - or _ between them"
        )
    if len(kernel) > _LONGEST_NAME:
        raise InputError(f"NAME has {len(kernel)} characters, but may have at most {_LONGEST_NAME}")
    if folder.exists():
        raise InputError(f"./{folder} already exists")
    if owner := _owner(kernel, module):
        raise InputError(f"{kernel!r} is already the name of {owner}")

    try:
        folder.mkdir()
    except OSError as error:
        raise InputError(f"cannot make ./{folder}: {error.strerror}") from error
    try:
        for source in _STARTER.rglob("*.in"):
            path = source.relative_to(_STARTER).with_suffix("").as_posix().replace("MODULE", module)
            text = Template(source.read_text(encoding="utf-8")).substitute(kernel=kernel, module=module)
            write_file(folder / path, text.encode())
    except BaseException:
        shutil.rmtree(folder)  # half a package would also block the next try
        raise
    print(f"Wrote ./{folder}. Its kernel is in src/{module}/kernel.py. Next:\n")
    print(f"  pip install -e ./{folder}\n  kcli verify {kernel}\n  kcli bench {kernel}")


def _owner(kernel: str, module: str) -> str | None:
    """What the new package would hide or replace, once installed."""
    if kernel in map(plain_spelling, metadata.entry_points(group="kcli.plugins").names):
        return "an installed kernel"
    if keyword.iskeyword(module):
        return "a Python keyword"
    if any(metadata.distributions(name=kernel)):
        return "an installed package"
    if module in sys.stdlib_module_names or find_spec(module):
        return "a Python module"
    return None
