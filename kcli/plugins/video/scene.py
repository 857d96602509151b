"""A synthetic video's queries, keys and values.

Tokens attend to similar content, and to nearby places. Each side also has channels that the other ignores,
which mislead any grouping that does not use the other side's metric. So the scene is built to reward
reblocking: it shows that an implementation works, and says nothing about real models.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

_WAVES = 64
_CONTENT, _PRIVATE, _HEAD_DIM = 32, 36, 128


def draw_head(
    grid: Sequence[int], beta: float, objects: bool, head_dim: int, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """fp32 [N, head_dim] each. `beta` weighs position; without objects, content varies smoothly."""
    places = torch.cartesian_prod(*(torch.arange(side, device=device) / side for side in grid))

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, device=device)

    def field(channels: int) -> Tensor:
        frequencies = torch.cat([2 * normal(1, _WAVES), 8 * normal(2, _WAVES)])
        waves = (places @ frequencies + 2 * math.pi * torch.rand(_WAVES, device=device)).cos()
        smooth = waves @ normal(_WAVES, channels) / math.sqrt(_WAVES / 2)
        return math.sqrt(0.7) * smooth + math.sqrt(0.3) * normal(len(places), channels)

    kinds, variation = (16, 0.5) if objects else (1, 3.0)
    prototypes = F.normalize(normal(kinds, _CONTENT))[field(kinds).argmax(1)]
    content = F.normalize(prototypes + variation * field(_CONTENT) / math.sqrt(_CONTENT))
    angles = torch.cat([frequency * places for frequency in (1, 2, 4, 8)], 1)
    position = beta * torch.cat([angles.cos(), angles.sin()], 1) / math.sqrt(12)

    # A smaller head has fewer private channels.
    private = (head_dim - _HEAD_DIM) // 2 + _PRIVATE
    unused = places.new_zeros(len(places), private)
    q = torch.cat([content, position, field(private) / math.sqrt(private), unused], 1)
    k = torch.cat([content, position, unused, field(private) / math.sqrt(private)], 1)
    rotation = torch.linalg.qr(torch.randn(head_dim, head_dim)).Q.to(device) * math.sqrt(8 * head_dim**0.5)
    q, k = ((x + 0.03 * normal(*x.shape)) @ rotation for x in (q, k))
    return q, k, field(head_dim)
