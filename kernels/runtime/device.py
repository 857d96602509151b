"""Where a kernel may run, and what that device has."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from kcli.kernels.runtime.compat import INTERPRETING, why_interpreter_fails

# Few enough to be quick, and enough that the interpreter still splits work among CTAs.
_INTERPRETER_SMS = 4

CACHED_GRIDS = 16  # a video's grid has a few tables on the host, and a server may meet any number of grids
_read_by_graphs: set[Tensor] = set()  # at every replay, so they are never freed
_ALREADY_CURRENT = nullcontext()
_gpu_count = functools.cache(torch.cuda.device_count)


class StandIn(NamedTuple):
    """A GPU that is not there, for which launches on CPU tensors are only compiled."""

    capability: tuple[int, int]
    sms: int


stand_in: StandIn | None = None


def launch_guard(name: str, tensor: Tensor) -> AbstractContextManager[object]:
    """Make the tensor's device current, since Triton launches there; refuse one where it cannot run."""
    if INTERPRETING:
        _check_interpreter(name, tensor)
        return _ALREADY_CURRENT
    if not tensor.is_cuda:
        if stand_in:
            return _ALREADY_CURRENT
        raise RuntimeError(
            f"{name} is on {tensor.device}, but the kernels need a CUDA device: set TRITON_INTERPRET=1 "
            "before importing kcli.kernels to run them slowly on the CPU, or use kcli.references"
        )
    if problem := _why_unsupported(index := tensor.get_device()):
        raise RuntimeError(f"{name} is on {problem}: use an NVIDIA GPU from sm_80 on, or kcli.references")
    if _gpu_count() == 1 or index == torch.cuda.current_device():
        return _ALREADY_CURRENT
    return torch.cuda.device(tensor.device)


@functools.cache
def _why_unsupported(index: int) -> str | None:
    if torch.version.hip:
        return "an AMD GPU, and the kernels do not support ROCm"
    major, minor = torch.cuda.get_device_capability(index)
    if major < 8:
        return f"a {torch.cuda.get_device_name(index)}, whose sm_{major}{minor} is too old for the kernels"
    return None


def _check_interpreter(name: str, tensor: Tensor) -> None:
    if reason := why_interpreter_fails():
        raise RuntimeError(reason)
    if tensor.dtype == torch.bfloat16:
        raise RuntimeError(
            f"{name} is bf16, which Triton's interpreter gets wrong: use fp16 or fp32, or a GPU"
        )


@functools.cache
def sm_count(device: torch.device) -> int:
    if device.type != "cuda":
        return stand_in.sms if stand_in else _INTERPRETER_SMS
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def stream_k_sms(device: torch.device) -> int:
    """The SMs, down to a multiple of 8, with which Stream-K rarely splits equal sequences."""
    sms = sm_count(device)
    return sms - sms % 8 or sms


def upload(table: Tensor, device: torch.device) -> Tensor:
    """Copy a small CPU table without making the host wait, also while a CUDA graph is captured.

    The table must be a cached one, so that it is pinned only once.
    """
    if device.type != "cuda":
        return table
    pinned = _pinned(table)
    if torch.cuda.is_current_stream_capturing():
        _read_by_graphs.add(pinned)
    return pinned.to(device, non_blocking=True)


@contextmanager
def meanwhile(device: torch.device, work: Callable[[], object]) -> Iterator[None]:
    """Queue `work` on a second stream, to run beside the block. It must write into tensors made before it."""
    if device.type != "cuda":
        work()
        yield
        return
    current, second = torch.cuda.current_stream(device), _second_stream(torch.cuda.current_stream(device))
    second.wait_stream(current)
    try:
        with torch.cuda.stream(second):
            work()
        yield
    finally:
        current.wait_stream(second)


@functools.cache
def _second_stream(first: torch.cuda.Stream) -> torch.cuda.Stream:
    """Always the same, since each stream keeps memory of its own. Its CTAs go first."""
    return torch.cuda.Stream(first.device, priority=-1)


@functools.lru_cache(maxsize=4 * CACHED_GRIDS)
def _pinned(table: Tensor) -> Tensor:
    return table.pin_memory()


def _capability(device: torch.device) -> tuple[int, int]:
    if stand_in:
        return stand_in.capability
    is_nvidia = device.type == "cuda" and not INTERPRETING and torch.version.cuda
    return torch.cuda.get_device_capability(device) if is_nvidia else (0, 0)


def has_fp8_cast(device: torch.device) -> bool:
    return _capability(device) >= (8, 9)


def rounds_to_fp8(device: torch.device) -> bool:
    """Whether the cast from fp32 rounds correctly. It does not on sm_89 under Triton 3.6, or interpreted."""
    return is_hopper_or_later(device)


def is_hopper_or_later(device: torch.device) -> bool:
    return _capability(device) >= (9, 0)


def is_hopper(device: torch.device) -> bool:
    """Later GPUs lack its warpgroup MMA."""
    return _capability(device) == (9, 0)
