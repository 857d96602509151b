"""A convolution as a sum of shifted slices. Inductor fuses that into one kernel, which can beat `conv2d`."""

import functools
import itertools

import torch
from torch import Tensor

from kcli.api import Unsupported
from kcli.plugins.common import as_pair

_MOST_SLICES = 128  # more take too long to compile


def require_few_slices(weight: Tensor) -> None:
    if weight[0].numel() > _MOST_SLICES:
        raise Unsupported(f"it is for convolutions of up to {_MOST_SLICES} taps")


def sum_of_slices(
    padded: Tensor, weight: Tensor, stride: int | tuple[int, int] = 1, dilation: int | tuple[int, int] = 1
) -> Tensor:
    """`conv2d` without padding. The weight's shape gives the groups."""
    matrix = torch.unflatten(padded.float(), 1, (-1, weight.shape[1]))
    taps = torch.unflatten(weight.float(), 0, (matrix.shape[1], -1))

    def shifted(axis: int, tap: int) -> slice:
        step = as_pair(dilation)[axis]
        later_taps = weight.shape[2 + axis] - 1 - tap
        return slice(tap * step, padded.shape[2 + axis] - later_taps * step, as_pair(stride)[axis])

    terms = (
        taps[:, :, channel, row, col, None, None]
        * matrix[:, :, channel, None, shifted(0, row), shifted(1, col)]
        for channel, row, col in itertools.product(*map(range, weight.shape[1:]))
    )
    return functools.reduce(torch.add, terms).flatten(1, 2).to(padded.dtype)


def depthwise_sum_of_slices(padded: Tensor, weight: Tensor) -> Tensor:
    """Without an axis for groups. With one, torch 2.11's Inductor is slower, and its layer's q.grad wrong."""
    _, _, kernel_rows, kernel_cols = weight.shape
    rows, cols = padded.shape[2] - kernel_rows + 1, padded.shape[3] - kernel_cols + 1
    matrix, taps = padded.float(), weight.float()
    terms = (
        taps[:, :, row, col, None] * matrix[:, :, row : row + rows, col : col + cols]
        for row, col in itertools.product(range(kernel_rows), range(kernel_cols))
    )
    return functools.reduce(torch.add, terms).to(padded.dtype)
