"""What the NVIDIA driver says of itself and of the GPU's clocks."""

import functools
from typing import Any

import pynvml
import torch

_SLOWDOWNS = (
    pynvml.nvmlClocksThrottleReasonSwPowerCap
    | pynvml.nvmlClocksThrottleReasonHwSlowdown
    | pynvml.nvmlClocksThrottleReasonSwThermalSlowdown
    | pynvml.nvmlClocksThrottleReasonHwThermalSlowdown
    | pynvml.nvmlClocksThrottleReasonHwPowerBrakeSlowdown
)


@functools.cache
def _handle(device: torch.device) -> Any:
    """None where NVML does not answer, as in some containers and on MIG slices."""
    try:
        pynvml.nvmlInit()
        # By UUID, since CUDA_VISIBLE_DEVICES renumbers devices for torch and not for NVML.
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
        pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle)
    except pynvml.NVMLError:
        return None
    return handle


def driver_version(device: torch.device) -> str | None:
    return str(pynvml.nvmlSystemGetDriverVersion()) if device.type == "cuda" and _handle(device) else None


def is_throttled(device: torch.device) -> bool:
    handle = _handle(device)
    return bool(handle and pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle) & _SLOWDOWNS)
