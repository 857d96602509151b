"""What the video kernels' stored winners are keyed by."""

from torch import Tensor

from kcli.kernels.runtime.config import Config, configured
from kcli.kernels.runtime.integers import next_power_of_2


def configured_for(config: Config, x: Tensor, **more: object) -> Config:
    """x is [batch, tokens, heads, D]."""
    tokens = next_power_of_2(x.shape[1])
    return configured(config, x.device, tokens=tokens, head_dim=x.shape[3], dtype=x.dtype, **more)
