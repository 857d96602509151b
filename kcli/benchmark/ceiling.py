"""This device's measured limits: memory bandwidth, and the rate of a large matrix product."""

import functools

import torch
import triton
import triton.language as tl

from kcli.benchmark.clocks import Call, eager_clock
from kcli.core.machine import free_memory, interpreting

_READ_BLOCK = 4096


@triton.jit
def read_kernel(values_ptr: tl.tensor, sums_ptr: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Only reads. `Tensor.sum` does not reach the memory's speed, so good kernels would seem to exceed it."""
    values = tl.load(values_ptr + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))
    tl.store(sums_ptr + tl.program_id(0), tl.sum(values))


def _best_seconds(device: torch.device, call: Call) -> float:
    clock = eager_clock(device)
    call()
    batch = [call] * (4 if device.type == "cuda" else 1)
    return min(clock.measure(batch, 1, 100).device_us for _ in range(5)) / 1e6


@functools.cache
def bytes_per_second(device: torch.device) -> float:
    """The better of reading and copying, which counts bytes read and bytes written."""
    size = min(1 << 30 if device.type == "cuda" else 1 << 27, free_memory(device) // 4)
    blocks = size // (4 * _READ_BLOCK)
    source = torch.rand(blocks * _READ_BLOCK, device=device)
    target = torch.empty_like(source)

    def read() -> object:
        if interpreting():
            return source.sum()
        return read_kernel[(blocks,)](source, target, BLOCK=_READ_BLOCK, enable_fp_fusion=True)

    return source.nbytes / min(
        _best_seconds(device, read), _best_seconds(device, lambda: target.copy_(source)) / 2
    )


@functools.cache
def flops_per_second(device: torch.device) -> float:
    """In fp16 on a GPU and in fp32 on a CPU, whatever the case's dtype: the fastest common units."""
    side, dtype = (8192, torch.float16) if device.type == "cuda" else (1024, torch.float32)
    matrix = torch.randn(side, side, dtype=dtype, device=device)
    return 2 * side**3 / _best_seconds(device, lambda: matrix @ matrix)
