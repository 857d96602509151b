"""The convolution options that the function and the module share."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

Size = int | tuple[int, int]


class Convolution(NamedTuple):
    """Checked options. `top` and `left` are the rows and columns of zeros that go before the matrix."""

    top: int
    left: int
    row_stride: int
    col_stride: int
    row_dilation: int
    col_dilation: int
    groups: int
    out_length: int


def as_pair(name: str, size: Size, *, least: int) -> tuple[int, int]:
    """(query axis, key axis) from one integer or two."""
    rows, cols = size if isinstance(size, Sequence) and len(size) == 2 else (size, size)
    if not (hasattr(rows, "__index__") and hasattr(cols, "__index__")):
        raise TypeError(f"{name} is {size!r}, but must be an integer or a pair of integers")
    rows, cols = operator.index(rows), operator.index(cols)
    if rows < least or cols < least:
        raise ValueError(f"{name} is {size}, but must be at least {least}")
    return rows, cols


def check_channels(in_channels: int, out_channels: int, groups: int) -> None:
    if in_channels < 1 or out_channels < 1:
        raise ValueError(
            f"there are {in_channels} input and {out_channels} output channels, but 1 is the least"
        )
    if groups < 1 or in_channels % groups or out_channels % groups:
        raise ValueError(
            f"groups is {groups}, but must divide the {in_channels} input and {out_channels} output channels"
        )
