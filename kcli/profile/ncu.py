"""Running Nsight Compute on the launches of one call."""

import csv
import io
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from kcli.benchmark.workload import Rotation, Workload
from kcli.core import machine, processes, registry
from kcli.core.errors import InputError
from kcli.core.providers import load_providers

METRICS = {
    "ncu_dram": "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed",
    "ncu_l2": "lts__throughput.avg.pct_of_peak_sustained_elapsed",
    "ncu_sm": "sm__throughput.avg.pct_of_peak_sustained_elapsed",
    "ncu_tensor_cores": "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed",
    "ncu_occupancy": "sm__warps_active.avg.pct_of_peak_sustained_active",
}


def require_ncu() -> None:
    if not shutil.which("ncu"):
        raise InputError("--ncu needs Nsight Compute's `ncu` on the PATH")


def run_ncu(report: Path, *call: Any) -> list[dict[str, Any]]:
    """Writes the whole report. Returns each kernel's name, and its `METRICS` as shares."""
    command = ["ncu", "--profile-from-start", "off", "--set", "full", "--metrics", ",".join(METRICS.values())]
    # The card may be shared, so its clocks stay as they are. In a file's name, ncu expands a %.
    command += ["--clock-control", "none", "--force-overwrite", "--export", str(report).replace("%", "%%")]
    try:
        processes.call(f"{__name__}:call_once", *call, under=command)
    except ChildProcessError as error:
        raise InputError(f"ncu failed, and says why above: {error}") from error
    table = subprocess.check_output(["ncu", "--import", report, "--csv", "--page", "raw"], text=True)
    _, *rows = csv.DictReader(io.StringIO(table))  # the first holds the units
    return [
        {"name": row["Kernel Name"]} | {name: _share(row.get(metric)) for name, metric in METRICS.items()}
        for row in rows
    ]


def _share(percent: str | None) -> float | None:
    try:
        return float(percent or "") / 100
    except ValueError:  # this GPU lacks the counter
        return None


def call_once(
    source: registry.Source,
    params: Mapping[str, Any],
    name: str,
    path: str | None,
    mode: str,
    device_name: str,
    seed: int,
) -> None:
    device = machine.select_device(device_name)
    spec = registry.load(*source).spec
    provider = next(provider for provider in load_providers(spec, [name]) if provider.path == path)
    workload = Workload(spec, provider, mode, Rotation(spec, spec.case(**params), device, seed, 0))
    workload.call(0)()
    call = workload.call(0)
    torch.cuda.synchronize()
    with torch.cuda.profiler.profile():
        call()
        torch.cuda.synchronize()
