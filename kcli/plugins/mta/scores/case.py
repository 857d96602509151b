"""A multi-token attention case, and the lists of them that are checked and timed."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from kcli.api import DType, Model, in_each_dtype, itemsize, require_at_least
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


VERIFY_CASES = [
    *in_each_dtype(
        Case(1, 16),
        Case(2, 5, 2, 3, (3, 5), causal_conv=False, pattern="planted", layout="sliced"),
        Case(1, 19, 4, 2, 2, 0, groups=2, bias=False, pattern="peaked", layout="transposed"),
        Case(1, 21, 1, 2, (1, 11), pattern="masked"),
        Case(1, 1),
        Case(1, 18, 2, stride=2, dilation=(1, 3), pattern="masked", sparse=True),
    ),
    Case(1, 300, 1, dtype="fp16", pattern="planted"),  # many tiles, and no option
    Case(seq_len=1024, pattern="planted"),
    Case(seq_len=1000, dtype="fp16", pattern="masked", causal_conv=False),
    Case(seq_len=1024, dtype="fp32", pattern="peaked"),
    Case(seq_len=1024, sparse=True),
]

FULL_CASES = [
    *in_each_dtype(
        Case(1, 40, 16, kernel_size=5, groups=16, pattern="planted"),
        Case(1, 48, 16, pattern="peaked", causal_conv=False),
        Case(2, 7, 3, 70, 4, 5, pattern="planted"),
        Case(1, 8, 2, stride=2, causal_conv=False),
        Case(1, 33, 2, dilation=2, pattern="planted"),
    ),
    Case(seq_len=4096),
    Case(seq_len=2048, channels=16, kernel_size=5, groups=16, pattern="peaked"),
    Case(seq_len=1024, channels=16, dtype="fp16", pattern="planted"),
    Case(seq_len=1024, kernel_size=(7, 11), groups=4, pattern="masked"),
    Case(seq_len=1024, stride=3, dilation=2, dtype="fp16", pattern="peaked"),
    Case(seq_len=2048, dtype="fp32", pattern="planted", sparse=True),
    Case(seq_len=8192, stride=2, sparse=True),
    Case(seq_len=16384, pattern="planted"),
]

BENCH_CASES = [
    *(Case(seq_len=length) for length in (32, 128, 1024, 4095, 4096, 8192)),
    Case(seq_len=2048, channels=16, kernel_size=5, groups=16),
    Case(seq_len=2048, channels=16),
    Case(seq_len=2048, sparse=True),
    Case(seq_len=2048, dtype="fp32", sparse=True),
]
CPU_BENCH_CASES = [Case(seq_len=128)]
