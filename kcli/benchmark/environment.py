"""Where a result came from: hardware, library versions and source commit."""

import functools
import inspect
import platform
import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

import torch


@functools.cache
def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    # psutil has no name for the CPU. Stored rows pair up by this one, so it must stay as it is.
    models = re.findall(r"^model name\s*:\s*(.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{models[0] if models else platform.machine()} ({torch.get_num_threads()} threads)"


def card_id(device: torch.device) -> str | None:
    """Tells two GPUs of one model apart. Their speeds can differ by a few percent."""
    return str(torch.cuda.get_device_properties(device).uuid)[:8] if device.type == "cuda" else None


_distributions_by_module = functools.cache(metadata.packages_distributions)


@functools.cache
def library_versions(peer_module: str | None) -> dict[str, str]:
    names = [
        "kcli-kernels",
        "triton",
        *(_distributions_by_module().get(peer_module, []) if peer_module else []),
    ]
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    return versions | {name: metadata.version(name) for name in names}


def git_commit(defined_in_plugin: type) -> str | None:
    """The commit of the checkout that tracks the plugin's source, marked "-dirty" after an edit."""
    source = Path(inspect.getfile(defined_in_plugin))
    if not shutil.which("git"):
        return None
    for query in (
        ["ls-files", "--error-unmatch", source.name],
        ["describe", "--always", "--dirty", "--exclude=*"],
    ):
        answer = subprocess.run(
            ["git", "-C", source.parent, *query], capture_output=True, text=True, check=False
        )
        if answer.returncode:
            return None
    return answer.stdout.strip()
