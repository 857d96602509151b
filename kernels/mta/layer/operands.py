"""What the forward and the backward pass both take, and how they cut it into bands."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kcli.kernels.mta.layer.bands import Band, Plan, plan_bands


class Weights(NamedTuple):
    pre_conv: Tensor | None
    pre_mix: Tensor | None
    post_conv: Tensor | None
    post_mix: Tensor | None

    def contiguous(self) -> "Weights":
        return Weights(*(None if weight is None else weight.contiguous() for weight in self))

    @property
    def context(self) -> int:
        """How many earlier queries a row depends on."""
        return halo(self.pre_conv) + halo(self.post_conv)

    @property
    def softmax_mixes(self) -> tuple[Tensor | None, Tensor | None]:
        """The mixes with no convolution between them and the softmax."""
        return self.pre_mix, self.post_mix if self.post_conv is None else None


def halo(conv: Tensor | None) -> int:
    """How many earlier rows a convolution reads."""
    return 0 if conv is None else conv.shape[2] - 1


class Operands(NamedTuple):
    """What both passes take."""

    q: Tensor
    k: Tensor
    v: Tensor
    stats: Tensor  # of the softmax; the forward pass fills it
    weights: Weights
    documents: Tensor | None  # from `documents_table`
    scale: float

    def of(self, sequences: slice) -> "Operands":
        q, k, v, stats, weights, documents, scale = self
        q, k, v, stats = (some(tensor, sequences) for tensor in (q, k, v, stats))
        documents = None if documents is None else some(documents, sequences)
        return Operands(q, k, v, stats, weights, documents, scale)


def workspace(
    q: Tensor, length: int, weights: Weights, others: Sequence[torch.dtype]
) -> tuple[Plan, Sequence[Tensor]]:
    """The bands, and their buffers: an fp32 one for the scores, and then the others."""
    batch, heads, queries, _ = q.shape
    dtypes = torch.float32, *others
    plan = plan_bands(batch, heads, queries, length, weights.context, sum(d.itemsize for d in dtypes))
    return plan, [q.new_empty(plan.buffer_size, dtype=dtype) for dtype in dtypes]


# Slicing costs the host microseconds, so these two skip a slice that would keep everything.
def some(tensor: Tensor, sequences: slice) -> Tensor:
    return tensor if sequences.stop - sequences.start >= tensor.shape[0] else tensor[sequences]


def rows_of(vectors: Tensor, band: Band) -> Tensor:
    """From the band's first query on. The last query is at the last key."""
    rows = band.length - band.first
    return vectors if rows == vectors.shape[2] else vectors[:, :, -rows:]
