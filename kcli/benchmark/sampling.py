"""Collecting one provider's samples, and deciding when there are enough."""

import math

import numpy as np

from kcli.benchmark.clocks import Clock, Reading
from kcli.benchmark.workload import Workload

SAMPLE_US = 1000  # long enough that the few microseconds between two events do not count
SECONDS_PER_PROVIDER = 1.0
HOST_LOOP_US = 200_000
MAX_SAMPLES = 500
MIN_SLOW_SAMPLES = 8  # of calls so slow that the usual minimum would take twice the time allowed


class Sampler:
    def __init__(self, workload: Workload, clock: Clock) -> None:
        """Warms up on every input set, and sizes the batches."""
        self._workload, self._clock = workload, clock
        self._sets = len(workload.rotation.sets)
        for _ in range(self._sets):
            workload.batch(1)[0]()
        self._cold_host_us = clock.measure(workload.batch(1), 1, 0).host_us
        one_call_us = clock.measure(workload.batch(1), 1, self._cold_host_us).device_us
        self.calls_per_sample = min(workload.rotation.max_calls, math.ceil(SAMPLE_US / max(one_call_us, 1)))
        self.peak_memory = clock.peak_memory(workload.batch(1)[0])
        host_calls = int(np.clip(HOST_LOOP_US / max(one_call_us, 1), 3, 25))
        self.host_us = clock.host_time(workload.batch(1)[0] for _ in range(host_calls))
        self._readings: list[Reading] = []
        if self.calls_per_sample > 1:
            self._measure()  # lets the allocator grow to a whole batch

    def _measure(self) -> Reading:
        return self._clock.measure(
            self._workload.batch(self.calls_per_sample), self._sets, self._cold_host_us
        )

    def sample(self) -> None:
        self._readings.append(self._measure())

    @property
    def readings(self) -> list[Reading]:
        """Without those that a hiccup on the host spoilt, unless the provider always waits for the GPU."""
        gapless = [reading for reading in self._readings if reading.gapless]
        return gapless if 2 * len(gapless) >= len(self._readings) else self._readings

    @property
    def samples_us(self) -> list[float]:
        return [reading.device_us for reading in self.readings]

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


def is_enough(
    samplers: list[Sampler], clock: Clock, rounds: int, seconds: float, seconds_each: float | None = None
) -> bool:
    """All stop together, so that every provider is sampled over the same stretch of time."""
    allowed = (seconds_each or SECONDS_PER_PROVIDER) * len(samplers)
    if rounds < clock.min_samples:
        return not samplers or (rounds >= MIN_SLOW_SAMPLES and seconds >= 2 * allowed)
    return rounds >= MAX_SAMPLES or seconds >= allowed or all(sampler.is_steady for sampler in samplers)
