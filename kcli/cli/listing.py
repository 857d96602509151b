"""`kcli list`. Loading the plugins takes seconds, so its answer is kept until something changes."""

import contextlib
import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kcli.cli import options
from kcli.cli.output import emit
from kcli.core.errors import InputError
from kcli.core.files import write_file
from kcli.report.listing import Entry, listing_section

_DECIDING_VARIABLES = ("CUDA_", "NVIDIA_", "TRITON_INTERPRET", "LD_LIBRARY_PATH")


def list_kernels(
    output_format: options.Format = "table",
    device_name: options.Device = "auto",
    debug: options.Debug = False,
) -> None:
    """Show the installed kernels and their providers."""
    if "torch" in sys.modules:  # a program has called this, and may have changed anything
        listing = _load(device_name)
    elif not (listing := _kept(situation := _situation(device_name))):
        _keep(listing := _load(device_name), situation)
    entries = [Entry(*entry) for entry in listing["entries"]]
    section = listing_section(f"Kernels on {listing['device']}", listing["summaries"], entries)
    emit(output_format, [entry._asdict() for entry in entries], [section])


def _load(device_name: str) -> dict[str, Any]:
    from kcli.core import machine, registry
    from kcli.core.availability import list_providers

    device = machine.select_device(device_name)
    with contextlib.redirect_stdout(sys.stderr):
        plugins, broken = registry.load_all()
    entries = list_providers(plugins, broken, device)
    return {
        "device": str(device),
        "summaries": {p.name: p.spec.summary for p in plugins},
        "entries": entries,
    }


def _keep(listing: dict[str, Any], situation: str) -> None:
    if any(status == "broken" for _, _, status, _ in listing["entries"]):  # it may be mended anywhere
        return
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    # An installer changes its folder, which the situation covers. An editable install's files are edited.
    edited = [file for file in files if isinstance(file, str) and "site-packages" not in file]
    with contextlib.suppress(InputError):
        write_file(_cache_file(), json.dumps([situation, _ages(edited), listing]).encode())


def _kept(situation: str) -> dict[str, Any]:
    try:
        kept_situation, ages, listing = json.loads(_cache_file().read_bytes())
    except (OSError, ValueError, TypeError):
        return {}
    return dict(listing) if kept_situation == situation and ages == _ages(ages) else {}


def _situation(device_name: str) -> str:
    """The environment, what is installed in it, and the machine's GPUs."""
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_DECIDING_VARIABLES))
    gpus = sorted(map(str, Path("/dev").glob("nvidia[0-9]*")))
    return repr((sys.executable, device_name, variables, os.uname(), gpus, _ages(sys.path)))


def _ages(paths: Iterable[str]) -> dict[str, int | None]:
    return {
        path: Path(path).stat().st_mtime_ns if os.access(path or ".", os.F_OK) else None for path in paths
    }


def _cache_file() -> Path:
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "kcli", "list.json")  # noqa: PTH111
