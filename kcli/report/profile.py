"""A call's launches as a table."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from kcli.core.spelling import format_value
from kcli.profile.launches import Launch
from kcli.profile.run import Profile
from kcli.report.cells import grouped, heading, number, percent, words
from kcli.report.table import Section

_MOST_LINES = 30  # beyond it, the launches of one kernel share a line
_NAME_WIDTH = 23
_RESOURCES = ("grid", "warps", "regs", "spill\nB", "shared\nKiB", "occu-\npancy")
_MOST_DIFFERENCE = 0.1
_DISAGREEING = "Those two disagree, so distrust both: is another process using this GPU?"
_OCCUPANCY = "Occupancy is the share of an SM's warps that registers and shared memory allow."


def profile_section(found: Profile) -> Section:
    row, launches = found.row, found.launches
    busy, idle = (sum(getattr(each, name) for each in launches) for name in ("time_us", "gap_us"))
    cells: list[Sequence[str]] = []
    for line in _lines(launches):
        time, gap = (sum(getattr(each, name) for each in line) for name in ("time_us", "gap_us"))
        cells.append(
            [_name(line), number(gap), number(time), percent(time / (busy + idle)), *_resources(line)]
        )
    notes = [
        f"Launches {number(busy)} µs + gaps {number(idle)} = {number(busy + idle)}. "
        f"Without the profiler a call takes {number(row.median_us)} µs, and the host {number(row.host_us)}.",
        *([_DISAGREEING] if abs((busy + idle) / (row.median_us or 1) - 1) > _MOST_DIFFERENCE else []),
        _OCCUPANCY,
        found.bound,
    ]
    title = f"{words(row.kernel, row.mode)}, provider {row.provider}, on {row.device}"
    columns = ("launch", "gap\nµs", "time\nµs", "share", *_RESOURCES)
    return Section(title, columns, cells, 1, heading(row.params, row.extra["defaults"]), notes)


def compiled_section(title: str, subtitle: str, launches: Sequence[Launch], arch: str) -> Section:
    cells: list[Sequence[str]] = [[_name(line), *_resources(line)] for line in _lines(launches)]
    notes = [_OCCUPANCY, "Nothing ran, so there are no times, and PyTorch's own launches are missing."]
    if too_large := dict.fromkeys(each.name for each in launches if not each.ctas_per_sm):
        notes.append(f"Too large for {arch}: {', '.join(too_large)}.")
    return Section(title, ("launch", *_RESOURCES), cells, 1, subtitle, notes)


def ncu_section(kernels: Sequence[Mapping[str, Any]]) -> Section:
    columns = ("launch", "DRAM", "L2", "SM", "tensor\ncores", "achieved\noccupancy")
    cells: list[Sequence[str]] = [
        [_short(name), *map(percent, shares)] for name, *shares in (k.values() for k in kernels)
    ]
    return Section(
        "Nsight Compute", columns, cells, 1, "Shares of the hardware's peaks, with each launch on its own."
    )


def _lines(launches: Sequence[Launch]) -> list[list[Launch]]:
    if len(launches) <= _MOST_LINES:
        return [[launch] for launch in launches]
    return grouped(launches, lambda each: (each.name, each.warps, each.registers, each.shared_bytes))


def _name(line: Sequence[Launch]) -> str:
    return _short(line[0].name) + (f"×{len(line)}" if len(line) > 1 else "")


def _short(name: str) -> str:
    """Of a C++ kernel, without its namespaces and arguments."""
    bare = re.split(r"[<(]", name.replace("(anonymous namespace)", "").removeprefix("void "))[0]
    bare = bare.rpartition("::")[2].strip() or name
    return bare if len(bare) <= _NAME_WIDTH else bare[: _NAME_WIDTH - 1] + "…"


def _resources(line: Sequence[Launch]) -> list[str]:
    first, grids = line[0], {each.grid for each in line}
    grid = "varies" if len(grids) > 1 else re.sub(r"(x1)+$", "", format_value(first.grid or "-"))
    counts = (
        "-" if count is None else str(count) for count in (first.warps, first.registers, first.spill_bytes)
    )
    shared = "-" if first.shared_bytes is None else f"{first.shared_bytes / 1024:.1f}"
    return [grid, *counts, shared, percent(first.occupancy)]
