"""Collecting one provider's samples, and deciding when there are enough."""

import functools
import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from kcli.benchmark.clocks import Clock, Reading
from kcli.benchmark.workload import Workload

SAMPLE_US = 1000  # long enough that the few microseconds between two events do not count
SECONDS_PER_PROVIDER = 1.0
HOST_LOOP_US = 200_000
MAX_SAMPLES = 500
MIN_SLOW_SAMPLES = 8  # of calls so slow that the usual minimum would take twice the time allowed

T = TypeVar("T")


def without_hiccups(readings: list[T], is_gapless: Callable[[T], bool]) -> list[T]:
    """Without those that a hiccup on the host spoilt, unless the provider always waits for the GPU."""
    gapless = list(filter(is_gapless, readings))
    return gapless if 2 * len(gapless) >= len(readings) else readings


class Sampler:
    def __init__(self, workload: Workload, clock: Clock) -> None:
        """Warms up on every input set, and sizes the batches."""
        self.workload, self._clock = workload, clock
        self._sets = len(workload.rotation.sets)
        for _ in range(self._sets):
            workload.batch(1)[0]()
        self._cold_host_us = clock.measure(workload.batch(1), 1, 0).host_us
        one_call_us = clock.measure(workload.batch(1), 1, self._cold_host_us).device_us
        self.calls_per_sample = min(workload.rotation.max_calls, math.ceil(SAMPLE_US / max(one_call_us, 1)))
        self.peak_memory = clock.peak_memory(workload.batch(1)[0])
        host_calls = int(np.clip(HOST_LOOP_US / max(one_call_us, 1), 3, 25))
        self.host_us = clock.host_time(workload.batch(1)[0] for _ in range(host_calls))
        self.all_readings: list[Reading] = []
        self.is_done = False
        batch = functools.partial(workload.batch, self.calls_per_sample)
        self._measure = clock.repeatable(batch, self._sets, self._cold_host_us)
        if self.calls_per_sample > 1:
            self._measure()  # lets the allocator grow to a whole batch

    def sample(self) -> None:
        if not self.is_done:
            self.all_readings.append(self._measure())

    @property
    def readings(self) -> list[Reading]:
        return without_hiccups(self.all_readings, lambda reading: reading.gapless)

    @property
    def samples_us(self) -> list[float]:
        return [reading.device_us for reading in self.readings]

    @property
    def median_us(self) -> float:
        return float(np.median(self.samples_us))

    @property
    def is_steady(self) -> bool:
        """Whether the median's 95% confidence interval is within the clock's noise target."""
        samples = self.samples_us
        p25, median, p75 = np.percentile(samples, (25, 50, 75))
        return bool(1.57 * (p75 - p25) / math.sqrt(len(samples)) <= self._clock.noise_target * median)

    @property
    def flags(self) -> list[str]:
        raised = {
            "noisy": not self.is_steady,
            "throttled": any(reading.throttled for reading in self.readings),
            "launch-gaps": not all(reading.gapless for reading in self.readings),
        }
        return [flag for flag, is_raised in raised.items() if is_raised]


IsEnough = Callable[[list[Sampler], int, float], bool]
"""Given the rounds and the seconds so far. All stop together, so that all span the same stretch of time."""


def until_steady(clock: Clock, seconds_each: float | None = None) -> IsEnough:
    def is_enough(samplers: list[Sampler], rounds: int, seconds: float) -> bool:
        allowed = (seconds_each or SECONDS_PER_PROVIDER) * len(samplers)
        if rounds < clock.min_samples:
            return not samplers or (rounds >= MIN_SLOW_SAMPLES and seconds >= 2 * allowed)
        return rounds >= MAX_SAMPLES or seconds >= allowed or all(sampler.is_steady for sampler in samplers)

    return is_enough
