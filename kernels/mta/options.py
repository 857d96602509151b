"""The convolution options that the function and the module share."""

import operator
from collections.abc import Sequence

Size = int | tuple[int, int]


def as_pair(name: str, size: Size, *, least: int) -> tuple[int, int]:
    """(query axis, key axis) from one integer or two."""
    try:
        rows, cols = map(operator.index, size if isinstance(size, Sequence) else (size, size))
    except (TypeError, ValueError):
        raise TypeError(f"{name} is {size!r}, but must be an integer or a pair of integers") from None
    if min(rows, cols) < least:
        raise ValueError(f"{name} is {size}, but must be at least {least}")
    return rows, cols


def check_options(
    in_channels: int, out_channels: int, stride: Size, dilation: Size, groups: int, sparse: bool
) -> None:
    for name, size in (("stride", stride), ("dilation", dilation)):
        if as_pair(name, size, least=1) != (1, 1):
            raise NotImplementedError(f"{name} is {size}, but only 1 is supported")
    if sparse:
        raise NotImplementedError("sparse is True, but only softmax is supported")
    if min(in_channels, out_channels) < 1:
        raise ValueError(
            f"there are {in_channels} input and {out_channels} output channels, but 1 is the least"
        )
    if groups < 1 or in_channels % groups or out_channels % groups:
        raise ValueError(
            f"groups is {groups}, but must divide the {in_channels} input and {out_channels} output channels"
        )
