"""Each layer's order of its tokens, kept from step to step.

Every call measures its errors afresh. So a stale order costs no accuracy, but needs more density.
"""

from dataclasses import dataclass

from torch import Tensor

from kcli.kernels.video.budget.search import Order

_TOLERATED_DENSITY = 1.1  # times what the order needed when it was new
_LONGEST_STEPS = 5  # as the noise clears, a new order may be better although the old one is no worse


@dataclass
class _Kept:
    order: Order
    step: int
    first_density: Tensor
    last_density: Tensor


class Layouts:
    def __init__(self) -> None:
        self._kept: dict[str, _Kept] = {}

    def get(self, layer: str) -> Order | None:
        return self._kept[layer].order if layer in self._kept else None

    def put(self, layer: str, order: Order, step: int, density: Tensor) -> None:
        self._kept.setdefault(layer, _Kept(order, step, density, density)).last_density = density

    def drop_stale(self, step: int) -> None:
        """It waits for the GPU, so call it between passes."""
        self._kept = {
            layer: kept
            for layer, kept in self._kept.items()
            if step < kept.step + _LONGEST_STEPS
            and kept.last_density.mean() <= _TOLERATED_DENSITY * kept.first_density.mean()
        }

    def clear(self) -> None:
        self._kept = {}
