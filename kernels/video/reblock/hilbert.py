"""The tokens that stand for a whole video: an even sample along a Hilbert curve through its grid.

It depends on the grid alone, so the host works it out once.
"""

import functools
import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from kcli.kernels.runtime.arguments import check_count
from kcli.kernels.runtime.device import CACHED_GRIDS
from kcli.kernels.video.checks import check_grid


def hilbert_midpoint_sample_indices(
    grid: Iterable[int], count: int, device: torch.device | str | None = None
) -> Tensor:
    """int64 [count]: the ids in the middle of `count` equal segments of the curve through grid (T, H, W)."""
    return torch.tensor(_sample(check_grid(grid), check_count("count", count)), device=device)


@functools.lru_cache(maxsize=2 * CACHED_GRIDS)
def cached_sample(grid: tuple[int, ...], count: int) -> Tensor:
    return torch.from_numpy(_sample(grid, count))


def _sample(grid: tuple[int, ...], count: int) -> np.ndarray:
    midpoints = (2 * np.arange(count) + 1) * math.prod(grid) // (2 * max(count, 1))
    ids: np.ndarray = _curve_ranks(grid).argsort()[midpoints]
    return ids


def _curve_ranks(grid: tuple[int, ...]) -> np.ndarray:
    """Skilling, "Programming the Hilbert curve" (2004): each bit turns or mirrors the cube below it."""
    axes = np.indices(grid).reshape(3, -1)
    ranks: np.ndarray = np.zeros_like(axes[0])
    for bit in reversed(range((max(grid) - 1).bit_length())):
        below = (1 << bit) - 1
        for axis in axes:
            digit = axis >> bit & 1
            ranks = ranks << 1 | (ranks & 1) ^ digit  # undoes the Gray code as it goes
            swapped = (axes[0] ^ axis) & below * (1 - digit)
            axis ^= swapped
            axes[0] ^= swapped | below * digit
    return ranks
