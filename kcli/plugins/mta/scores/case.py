"""A multi-token attention case, and the work that it is."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from kcli.api import DType, Model, itemsize, require_at_least
from kcli.plugins.common import as_pair


@dataclass(frozen=True)
class Case:
    batch: Annotated[int, "Sequences."] = 2
    seq_len: Annotated[int, "L: the scores are L × L."] = 1024
    channels: Annotated[int, "Input channels, or heads."] = 4
    out_channels: Annotated[int | None, "As many as input channels if left out."] = None
    kernel_size: Annotated[int | tuple[int, int], "One size, or queries x keys."] = 3
    padding: Annotated[int | tuple[int, int] | None, "Half the dilated kernel size if left out."] = None
    groups: Annotated[int, "Groups of channels that do not mix."] = 1
    bias: Annotated[bool, "Add a bias."] = True
    causal_conv: Annotated[bool, "Pad so that no row reads a later query."] = True
    dtype: Annotated[DType, "Of the scores and parameters."] = "bf16"
    pattern: Annotated[
        Literal["flat", "peaked", "planted", "masked"],
        "planted: dominant keys at the ends of rows and tiles. masked: −inf below the diagonal, NaN above.",
    ] = "flat"
    layout: Annotated[Literal["plain", "transposed", "sliced"], "How the scores lie in memory."] = "plain"
    stride: Annotated[int | tuple[int, int], "Of the convolution: one step, or queries x keys."] = 1
    dilation: Annotated[int | tuple[int, int], "From one tap of the kernel to the next."] = 1
    sparse: Annotated[bool, "Sparsemax in place of softmax."] = False

    def __post_init__(self) -> None:
        require_at_least(1, self, "batch", "seq_len", "channels", "out_channels", "kernel_size", "groups")
        require_at_least(1, self, "stride", "dilation")
        require_at_least(0, self, "padding")
        if self.channels % self.groups or self.filters % self.groups:
            raise ValueError(
                f"--groups is {self.groups}, which does not divide both the {self.channels} input "
                f"and the {self.filters} output channels"
            )
        rows, cols = self._out_shape
        if rows != cols or rows < 1:
            raise ValueError(
                f"--kernel-size, --padding, --stride and --dilation give a {rows}x{cols} output; "
                "it must be square and not empty"
            )

    @property
    def filters(self) -> int:
        return self.channels if self.out_channels is None else self.out_channels

    @property
    def kernel(self) -> tuple[int, int]:
        return as_pair(self.kernel_size)

    @property
    def strides(self) -> tuple[int, int]:
        return as_pair(self.stride)

    @property
    def spans(self) -> tuple[int, int]:
        """The rows and columns that the dilated kernel covers."""
        (rows, cols), (row_step, col_step) = self.kernel, as_pair(self.dilation)
        return (rows - 1) * row_step + 1, (cols - 1) * col_step + 1

    @property
    def pads(self) -> tuple[int, int]:
        return (self.spans[0] // 2, self.spans[1] // 2) if self.padding is None else as_pair(self.padding)

    @property
    def out_len(self) -> int:
        return self._out_shape[0]

    @property
    def _out_shape(self) -> list[int]:
        axes = zip(self.pads, self.spans, self.strides, strict=True)
        return [(self.seq_len + 2 * pad - span) // stride + 1 for pad, span, stride in axes]


def for_model(model: Model) -> dict[str, Any]:
    """A channel for each head. The heads that share a KV head mix with each other."""
    return {"channels": model.heads, "groups": model.kv_heads, "dtype": model.dtype}


def _triangle(side: int) -> int:
    return side * (side + 1) // 2


def bytes_moved(case: Case) -> int:
    """The scores up to the diagonal, and the whole output."""
    elements = case.channels * _triangle(case.seq_len) + case.filters * case.out_len**2
    return case.batch * elements * itemsize(case.dtype)


def backward_bytes_moved(case: Case) -> int:
    """The scores and the incoming gradient up to the diagonal, and the scores' whole gradient."""
    read = case.channels * _triangle(case.seq_len) + case.filters * _triangle(case.out_len)
    return case.batch * (read + case.channels * case.seq_len**2) * itemsize(case.dtype)


def flops(case: Case) -> int:
    taps = case.channels // case.groups * case.kernel[0] * case.kernel[1]
    return 2 * taps * case.batch * case.filters * _triangle(case.out_len)
