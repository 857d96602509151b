"""What a compiled kernel takes of an SM, and so how many of its CTAs an SM holds."""

import math
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kcli.core.errors import match_name
from kcli.core.files import write_file

_REGISTERS, _REGISTER_UNIT, _SCHEDULERS = 65536, 256, 4
_RESERVED_SHARED_BYTES, _SHARED_UNIT = 1024, 128  # for each CTA
WARP = 32


class Arch(NamedTuple):
    """An SM's limits."""

    capability: tuple[int, int]
    shared_bytes: int
    warps: int
    ctas: int
    sms: int
    """In its best-known GPU, for grids that follow their number."""

    def resident_ctas(self, warps: int, registers: int, shared_bytes: int) -> int:
        a_warp = math.ceil(max(registers, 1) * WARP / _REGISTER_UNIT) * _REGISTER_UNIT
        by_registers = _REGISTERS // _SCHEDULERS // a_warp * _SCHEDULERS // warps
        a_cta = math.ceil(shared_bytes / _SHARED_UNIT) * _SHARED_UNIT + _RESERVED_SHARED_BYTES
        return min(self.ctas, self.warps // warps, by_registers, self.shared_bytes // a_cta)


ARCHS = {
    "sm_80": Arch((8, 0), 164 << 10, 64, 32, 108),
    "sm_86": Arch((8, 6), 100 << 10, 48, 16, 82),
    "sm_89": Arch((8, 9), 100 << 10, 48, 24, 128),
    "sm_90": Arch((9, 0), 228 << 10, 64, 32, 132),
    "sm_100": Arch((10, 0), 228 << 10, 64, 32, 148),
    "sm_120": Arch((12, 0), 100 << 10, 48, 24, 170),
}


def arch_name(text: str) -> str:
    """From sm_90, sm90a, 90 or 9.0."""
    digits = re.fullmatch(r"(?:sm[-_]?)?(\d+)\.?(\d)[af]?", text.strip().lower())
    return match_name("--arch", f"sm_{digits[1]}{digits[2]}" if digits else text, ARCHS)


def arch_of(device: torch.device) -> Arch:
    gpu = torch.cuda.get_device_properties(device)
    ctas = ARCHS.get(f"sm_{gpu.major}{gpu.minor}", ARCHS["sm_90"]).ctas  # which torch does not tell
    warps = gpu.max_threads_per_multi_processor // WARP
    return Arch(
        (gpu.major, gpu.minor), gpu.shared_memory_per_multiprocessor, warps, ctas, gpu.multi_processor_count
    )


class Usage(NamedTuple):
    registers: int
    """Of a thread, as is the next."""
    spill_bytes: int
    shared_bytes: int
    warps: int


def usage_of(compiled: Any) -> Usage:
    report = inspect_cubin(compiled, "cuobjdump", "-res-usage")
    found = {name: int(size) for name, size in re.findall(r"\b(REG|STACK):(\d+)", report)}
    return Usage(found["REG"], found["STACK"], compiled.metadata.shared, compiled.metadata.num_warps)


def dump(kernels: Sequence[Any], folder: Path) -> None:
    """Each stage of each compiled kernel, numbered in the order of their launches."""
    distinct = {compiled.hash: compiled for compiled in kernels}.values()
    for number, compiled in enumerate(distinct, start=1):
        texts = {
            stage: compiled.asm[stage] for stage in ("ttir", "ttgir", "llir", "ptx") if stage in compiled.asm
        }
        for stage, text in (texts | {"sass": inspect_cubin(compiled, "nvdisasm", "-c")}).items():
            write_file(folder / f"{number:02}_{compiled.name[:100]}.{stage}", text.encode())


def inspect_cubin(compiled: Any, tool: str, *options: str) -> str:
    """With the tools that come with Triton."""
    from triton import knobs

    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [getattr(knobs.nvidia, tool).path, *options, cubin.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
