"""The file in which `kcli tune` stores winning configs: one for each GPU, Triton version and package."""

import functools
import glob
import hashlib
import inspect
import json
import logging
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

log = logging.getLogger(__name__)

VARIABLE, OFF = "KCLI_TUNED", "off"
_DEFAULT_FOLDER = "~/.config/kcli/tuned"


class Winner(NamedTuple):
    config: str  # from `type_name`
    problem: str
    fields: dict[str, Any]  # those that differ from the heuristic's
    tuned_on: str  # for people


class WinnersFile(NamedTuple):
    path: Path
    gpu: str
    triton: str
    source: Path  # the package that defines the configs, or their module if it has none

    def read(self) -> list[Winner]:
        """Raises ValueError if the file is broken or outdated."""
        if not os.path.exists(self.path):  # noqa: PTH110 (`Path.exists` raises in another user's home)
            return []
        try:
            saved = json.loads(self.path.read_bytes())
            for name, value in self._header().items():
                if saved[name] != value:
                    raise ValueError(f"its {name} is {saved[name]}, but here it is {value}")
            winners = [Winner(**entry) for entry in saved["winners"]]
        except (OSError, KeyError, TypeError, json.JSONDecodeError) as error:
            raise ValueError(f"it is broken ({type(error).__name__}: {error})") from error
        if any(list(map(type, winner)) != [str, str, dict, str] for winner in winners):
            raise ValueError("it is broken (an entry has a value of the wrong type)")
        return winners

    def as_text(self, winners: list[Winner]) -> str:
        return json.dumps(self._header() | {"winners": [w._asdict() for w in winners]}, indent=2) + "\n"

    def _header(self) -> dict[str, str]:
        return {"gpu": self.gpu, "triton": self.triton, "source_hash": _source_hash(self.source)}


def type_name(config_type: type) -> str:
    return f"{config_type.__module__}.{config_type.__qualname__}"


def chosen_folder() -> str | None:
    """None if stored winners are turned off."""
    text = os.environ.get(VARIABLE, "").strip() or _DEFAULT_FOLDER
    return None if text.lower() == OFF else text


def winners_file(folder: str, config_type: type, device: torch.device) -> WinnersFile:
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    source = Path(inspect.getfile(config_type))
    while (source.parent / "__init__.py").exists():
        source = source.parent
    # Unlike `Path.expanduser`, this does not fail for a user without a home.
    root = Path(os.path.expanduser(folder), re.sub(r"[^\w.]+", "-", gpu))  # noqa: PTH111
    package = config_type.__module__.partition(".")[0]
    path = root / f"triton-{triton.__version__}" / f"{package}.json"
    return WinnersFile(path, gpu, triton.__version__, source)


@functools.cache
def usable_winners(file: WinnersFile) -> list[Winner]:
    """A file that cannot be used is named, once."""
    try:
        winners = file.read()
    except ValueError as error:
        ignore(file.path, str(error))
        return []
    versions = sorted(glob.glob(f"{glob.escape(str(file.path.parents[1]))}/triton-*/{file.path.name}"))  # noqa: PTH207
    if versions and str(file.path) not in versions:
        ignore(Path(versions[-1]), f"this is Triton {file.triton}")
    return winners


def ignore(path: Path, reason: str) -> None:
    log.warning(
        "kcli ignores the tuned configs in %s: %s. Run `kcli tune` again, or delete it.", path, reason
    )


@functools.cache
def _source_hash(source: Path) -> str:
    files = sorted(source.rglob("*.py")) if source.is_dir() else [source]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]
