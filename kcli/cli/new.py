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
from kcli.core.entry_points import GROUP, PROVIDER_GROUP, installed
from kcli.core.errors import InputError, match_name, plain_spelling
from kcli.core.files import write_file

_STARTER = Path(__file__).with_name("starter")
_LONGEST_NAME = 40
_LAYERS = {"kernel": ["kernel"], "backward": ["kernel", "backward"], "provider": ["provider"]}
_BACKWARD = {
    "home": "backward",
    "gradients": """
    gradients=("x", "weight"),
    backward_bytes_moved=lambda case: 3 * bytes_moved(case) // 2,""",
    "backward_file": "\n| `backward.py` | the backward pass, and the function that has gradients |",
}


def new(
    name: Annotated[str, typer.Argument(metavar="NAME", help="Of the folder, the package and the kernel.")],
    template: Annotated[
        str,
        typer.Option(
            metavar="|".join(_LAYERS), help="A kernel, one with a backward pass, or a provider for `decode`."
        ),
    ] = "kernel",
    debug: options.Debug = False,
) -> None:
    """Start a package for your own kernel, in ./NAME."""
    folder, kernel = Path(name.strip()), plain_spelling(name)
    module, template = kernel.replace("-", "_"), match_name("template", template, _LAYERS)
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
        for layer in (_STARTER / name for name in ("common", *_LAYERS[template])):
            for source in layer.rglob("*.in"):
                path = source.relative_to(layer).with_suffix("").as_posix().replace("MODULE", module)
                text = Template(source.read_text(encoding="utf-8")).substitute(
                    _words(template, kernel, module)
                )
                write_file(folder / path, text.encode())
    except BaseException:
        shutil.rmtree(folder)  # half a package would also block the next try
        raise
    print(f"Wrote ./{folder}. Its kernel is in src/{module}/kernel.py. Next:\n")
    target = "decode" if template == "provider" else kernel
    check = f"decode --provider {kernel}" if template == "provider" else kernel
    print(f"  pip install -e ./{folder}\n  kcli verify {check}\n  kcli bench {target}")


def _words(template: str, kernel: str, module: str) -> dict[str, str]:
    """For the $names in the starter's files."""
    words = {"kernel": kernel, "module": module}
    if template == "provider":
        return words | {"group": PROVIDER_GROUP, "entry_point": f'"decode.{kernel}" = "{module}:provider"'}
    words |= {"group": GROUP, "entry_point": f'{kernel} = "{module}.plugin:plugin"'}
    return words | (
        _BACKWARD if template == "backward" else dict.fromkeys(_BACKWARD, "") | {"home": "kernel"}
    )


def _owner(kernel: str, module: str) -> str | None:
    """What the new package would hide or replace, once installed."""
    if kernel in map(plain_spelling, installed()):
        return "an installed kernel"
    if keyword.iskeyword(module):
        return "a Python keyword"
    if any(metadata.distributions(name=kernel)):
        return "an installed package"
    if module in sys.stdlib_module_names or find_spec(module):
        return "a Python module"
    return None
