"""The ratio of two providers' times in one race. Each round is a pair, so slow drift cancels."""

from typing import NamedTuple

import numpy as np

from kcli.benchmark.sampling import Sampler, without_hiccups
from kcli.results.compare import median_rank

_LEAST_ROUNDS, _MOST_ROUNDS = 30, 1000
_LEAST_SLOW_ROUNDS = 8
_WIDEST_INTERVAL = 0.003
_SECONDS = 5
_FIRST_CUT, _SCREENING_ROUNDS = 3, 15


class Ratio(NamedTuple):
    """The median, and its 95% confidence interval."""

    value: float
    low: float
    high: float

    def verdict(self, threshold: float) -> str:
        limit = 1 + threshold
        if self.low > limit or self.high < 1 / limit:
            return "slower" if self.value > 1 else "faster"
        return "same" if self.low >= 1 / limit and self.high <= limit else "unclear"


def ratio_of(before: Sampler, after: Sampler) -> Ratio:
    pairs = list(zip(before.all_readings, after.all_readings, strict=False))
    kept = without_hiccups(pairs, lambda pair: pair[0].gapless and pair[1].gapless)
    ratios = np.sort([new.device_us / old.device_us for old, new in kept])
    rank = median_rank(len(ratios))
    return Ratio(float(np.median(ratios)), float(ratios[rank]), float(ratios[-1 - rank]))


def is_settled(samplers: list[Sampler], rounds: int, seconds: float) -> bool:
    """A stopping rule for a race in which the others are compared with the first."""
    if not samplers or rounds >= _MOST_ROUNDS or (rounds >= _LEAST_SLOW_ROUNDS and seconds >= _SECONDS):
        return True
    if rounds < _LEAST_ROUNDS:
        return False
    ratios = (ratio_of(samplers[0], other) for other in samplers[1:])
    return all(ratio.high / ratio.low <= 1 + _WIDEST_INTERVAL for ratio in ratios)


def is_screened(samplers: list[Sampler], rounds: int, seconds: float) -> bool:
    """For a race of many, which only seeks those that beat the first. The others soon drop out."""
    if rounds >= _FIRST_CUT:
        for other in samplers[1:]:
            other.is_done = other.is_done or ratio_of(samplers[0], other).low > 1
    is_late = rounds >= _FIRST_CUT and seconds >= 4 * _SECONDS
    return not samplers or is_late or rounds >= _SCREENING_ROUNDS
