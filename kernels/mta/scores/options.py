"""The convolution options that the function and the module share."""

from typing import NamedTuple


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


def check_channels(in_channels: int, out_channels: int, groups: int) -> None:
    if in_channels < 1 or out_channels < 1:
        raise ValueError(
            f"there are {in_channels} input and {out_channels} output channels, but 1 is the least"
        )
    if groups < 1 or in_channels % groups or out_channels % groups:
        raise ValueError(
            f"groups is {groups}, but must divide the {in_channels} input and {out_channels} output channels"
        )
