"""What the sparse layers did."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor


class Call(NamedTuple):
    """One layer's, in one pass of the model. The tensors are a `VideoStats`'."""

    step: int
    layer: str
    reused_layout: bool
    order: Tensor
    density: Tensor
    error: Tensor


@dataclass
class Stats:
    """Dense steps and layers are left out. Reading a number waits for the GPU."""

    calls: list[Call] = field(default_factory=list)

    @property
    def density(self) -> float:
        """The mean over all heads and calls."""
        return float(self._all("density").mean()) if self.calls else 1.0

    @property
    def error(self) -> float:
        """The largest estimate for any head."""
        return float(self._all("error").max()) if self.calls else 0.0

    def _all(self, name: str) -> Tensor:
        return torch.cat([getattr(call, name).flatten().cpu() for call in self.calls])

    def __repr__(self) -> str:
        return f"Stats({len(self.calls)} calls, density={self.density:.3f}, error={self.error:.3f})"
