"""Timing one batch of calls from a cold cache, on a GPU or a CPU."""

import collections
import gc
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import torch

from kcli.benchmark.nvml import is_throttled
from kcli.core.streams import hold_other_streams, hold_stream

Call = Callable[[], object]


class Reading(NamedTuple):
    """Times are for one call."""

    device_us: float
    host_us: float
    gapless: bool = True
    throttled: bool = False


class Clock(Protocol):
    method: str
    cache_bytes: int
    min_samples: int
    noise_target: float

    def measure(self, calls: Sequence[Call], keep: int, expected_host_us: float) -> Reading:
        """Time the calls back to back. The last `keep` results stay alive, so that outputs rotate too."""

    def repeatable(
        self, batch: Callable[[], Sequence[Call]], keep: int, expected_host_us: float
    ) -> Callable[[], Reading]:
        """A function that takes one sample."""
        return lambda: self.measure(batch(), keep, expected_host_us)

    def host_time(self, calls: Iterable[Call]) -> float | None:
        """The median microseconds that the host spends in a call, where that is not the call's whole time."""

    def peak_memory(self, call: Call) -> int | None: ...


def eager_clock(device: torch.device) -> Clock:
    return CudaClock(device) if device.type == "cuda" else CpuClock()


def issue(calls: Sequence[Call], keep: int) -> float:
    """Make the calls, and return the host's microseconds for one."""
    results: collections.deque[object] = collections.deque(maxlen=keep)
    start = time.perf_counter()
    for call in calls:
        results.append(call())
    return (time.perf_counter() - start) * 1e6 / len(calls)


class CudaClock(Clock):
    method = "cuda-events/blocker/cold-l2"
    min_samples = 20
    noise_target = 0.002

    _BLOCKER_SLACK_US = 300

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.cache_bytes = int(torch.cuda.get_device_properties(device).L2_cache_size)
        self._flush = torch.zeros(self.cache_bytes, dtype=torch.float32, device=device)

    def measure(self, calls: Sequence[Call], keep: int, expected_host_us: float) -> Reading:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        # The GPU spins while the host queues the whole batch, and then runs it without waiting for a launch.
        hold_stream(2 * expected_host_us * len(calls) + self._BLOCKER_SLACK_US)
        self._flush.sum()  # reading, unlike writing, leaves no dirty lines for the timed calls to pay for
        hold_other_streams()
        start.record()
        host_us = issue(calls, keep)
        end.record()
        gapless = not start.query()
        end.synchronize()
        return Reading(
            start.elapsed_time(end) * 1e3 / len(calls), host_us, gapless, is_throttled(self.device)
        )

    def host_time(self, calls: Iterable[Call]) -> float | None:
        # In an unbroken loop, as in a model: after each wait for the GPU, the CPU starts cold and slow.
        median = statistics.median(issue([call], 1) for call in calls)
        torch.cuda.synchronize(self.device)
        return median

    def peak_memory(self, call: Call) -> int | None:
        gc.disable()  # older garbage that is freed during the call would hide what the call allocates
        try:
            torch.cuda.reset_peak_memory_stats(self.device)
            before = torch.cuda.memory_allocated(self.device)
            call()
            return torch.cuda.max_memory_allocated(self.device) - before
        finally:
            gc.enable()


class CpuClock(Clock):
    method = "cpu-wall/cold-cache"
    cache_bytes = 32 << 20
    min_samples = 5
    noise_target = 0.02

    def __init__(self) -> None:
        self._flush = torch.ones(self.cache_bytes, dtype=torch.float32)

    def measure(self, calls: Sequence[Call], keep: int, expected_host_us: float) -> Reading:
        self._flush.sum()
        wall_us = issue(calls, keep)
        return Reading(wall_us, wall_us)

    def host_time(self, calls: Iterable[Call]) -> float | None:
        return None

    def peak_memory(self, call: Call) -> int | None:
        return None  # PyTorch keeps no statistics of CPU memory
