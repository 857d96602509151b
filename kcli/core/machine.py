"""The device that a command uses, its memory, and Triton's interpreter."""

import os
import re
import resource
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import psutil
import torch

from kcli.api import Stage
from kcli.core.errors import InputError

COPIES_IN_A_CHECK = 3  # inputs are kept to compare, and results to compare with a rerun
_JOB_BYTES = 5 << 30
_OWN_CONTEXT_BYTES = 3 << 30  # the CUDA contexts of a command and its helper processes

# psutil reports the host's memory, whatever a container's limit.
_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
TOO_LARGE = "is too large for memory"
CROWDED = "other programs hold"


class TooLarge(InputError):
    pass


def select_device(text: str | None) -> torch.device:
    """Find the device, and make it this process's own."""
    device = find_device(text)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        # PyTorch says so, and mends it, when its backward thread's first operation is a matrix product.
        warnings.filterwarnings("ignore", "Attempting to run cuBLAS, but there was no current CUDA context")
    return device


def find_device(text: str | None) -> torch.device:
    """Call this before loading a plugin: the interpreter must be chosen before Triton is imported.

    It opens no CUDA context, which on a GPU in exclusive mode would lock a sweep's worker out.
    """
    name = (text or "auto").strip().lower()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
        return torch.device("cpu")
    if not (match := re.fullmatch(r"(?:cuda|gpu)(?::(\d+))?|(\d+)", name)):
        raise InputError(f"--device is {text!r}, but must be auto, cpu, cuda or cuda:N")
    index, count = int(match[1] or match[2] or 0), torch.cuda.device_count()
    if index >= count:
        raise InputError(f"--device is {text!r}, but PyTorch sees {count} CUDA device(s)")
    return torch.device("cuda", index)


def interpreting() -> bool:
    import triton  # not at the top: `find_device` must come first

    return bool(triton.knobs.runtime.interpret)


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    limits = [
        text for path in _CGROUP_LIMITS if path.exists() and (text := path.read_text().strip()) != "max"
    ]
    memory = psutil.Process().memory_info()
    in_use = memory.rss - memory.shared  # mapped files can be dropped
    return min([psutil.virtual_memory().available, *(int(limit) - in_use for limit in limits)])


def held_by_others(device: torch.device) -> tuple[int, int]:
    """The bytes of a GPU that other programs hold, and its capacity."""
    if device.type != "cuda":
        return 0, 0
    free, capacity = torch.cuda.mem_get_info(device)
    held = capacity - free - torch.cuda.memory_reserved(device)
    return held if held > _OWN_CONTEXT_BYTES else 0, capacity


def affordable_jobs(device: torch.device) -> int:
    """How many processes have a core each, and room for a check."""
    limits = [len(os.sched_getaffinity(0)), free_memory(torch.device("cpu")) // _JOB_BYTES]
    if device.type == "cuda":
        limits.append(torch.cuda.get_device_properties(device).total_memory // _JOB_BYTES)
    return max(1, min(limits))


def is_out_of_memory(error: BaseException | str) -> bool:
    # PyTorch's CPU allocator, and sizes beyond 64 bits, raise plain errors.
    pattern = (
        r"can't allocate memory|out of memory|bad_alloc|size calculation overflow|Overflow when unpacking"
    )
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(re.search(pattern, str(error)))


@contextmanager
def memory_guard(
    device: torch.device, label: str, stage: Stage[Any], case: Any, backward: bool
) -> Iterator[None]:
    """Refuse a case that cannot fit, and turn running out of memory into the same error."""
    free, needed = free_memory(device), 0

    def too_large(cause: str) -> TooLarge:
        held, capacity = held_by_others(device)
        others = f", while {CROWDED} about {held >> 30:,} GiB" if held and needed < capacity else ""
        return TooLarge(
            f"{label} {TOO_LARGE}: {cause}, and {device} has {free / 2**30:,.1f} GiB free{others}"
        )

    try:
        with _heap_limit(free) if device.type == "cpu" else nullcontext():
            traffic = (stage.bytes_moved, stage.backward_bytes_moved if backward else None)
            needed = COPIES_IN_A_CHECK * sum(count(case) for count in traffic if count)
            if needed > free:
                raise too_large(f"it needs about {needed >> 30:,} GiB")
            yield
    except Exception as error:
        if is_out_of_memory(error):
            raise too_large("checking it ran out") from error
        raise


@contextmanager
def _heap_limit(free: int) -> Iterator[None]:
    """Linux grants any allocation and kills the process later. Under a limit, the allocation fails."""
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = psutil.Process().memory_info().data + free * 9 // 10
    resource.setrlimit(
        resource.RLIMIT_DATA, (limit if soft == resource.RLIM_INFINITY else min(soft, limit), hard)
    )
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
