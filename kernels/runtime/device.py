"""Where a kernel may run, and the integer helpers that size its grid."""

import functools
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
import triton
from torch import Tensor

INTERPRETING: bool = triton.knobs.runtime.interpret

# Triton 3.9 warns unless this is stated, since its default is about to change.
COMPILER_OPTIONS = {"enable_fp_fusion": True}

# Small, so that the interpreter's few programs still split work and loop as a GPU's many do.
_INTERPRETER_PROCESSORS = 4

_ALREADY_CURRENT = nullcontext()
_gpu_count = functools.cache(torch.cuda.device_count)


def launch_guard(name: str, tensor: Tensor) -> AbstractContextManager[object]:
    """Make the tensor's device current, since Triton launches there; refuse one where it cannot run."""
    if INTERPRETING:
        _check_interpreter(name, tensor)
        return _ALREADY_CURRENT
    if not tensor.is_cuda:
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
    if triton.__version__.startswith("3.6.") and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        raise RuntimeError(
            f"the interpreter of Triton {triton.__version__} fails under numpy {np.__version__}: "
            "run pip install 'numpy<2.4', or use Triton 3.7 or newer"
        )
    if tensor.dtype == torch.bfloat16:
        raise RuntimeError(
            f"{name} is bf16, which Triton's interpreter gets wrong: use fp16 or fp32, or a GPU"
        )


@functools.cache
def processor_count(device: torch.device) -> int:
    if device.type != "cuda":
        return _INTERPRETER_PROCESSORS
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def upload(table: Tensor, device: torch.device) -> Tensor:
    """Copy a small CPU table without making the host wait, also while a CUDA graph is captured.

    The table must be a cached one: a graph reads its pinned copy at every replay, so that is never freed.
    """
    return _pinned(table).to(device, non_blocking=True) if device.type == "cuda" else table


@functools.cache
def _pinned(table: Tensor) -> Tensor:
    return table.pin_memory()


def _capability(device: torch.device) -> tuple[int, int]:
    is_nvidia = device.type == "cuda" and not INTERPRETING and torch.version.cuda
    return torch.cuda.get_device_capability(device) if is_nvidia else (0, 0)


def has_fp8_cast(device: torch.device) -> bool:
    return _capability(device) >= (8, 9)


def rounds_to_fp8(device: torch.device) -> bool:
    """Whether a cast from fp32 is right. Triton 3.6 rounds twice on sm_89; the interpreter makes 1.95 a 1."""
    return is_hopper_or_later(device)


def is_hopper_or_later(device: torch.device) -> bool:
    return _capability(device) >= (9, 0)


# Triton's own two are JIT-callable wrappers, and cost microseconds a call on the host.
def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
