"""A case of the whole multi-token attention, and the work that it is."""

from dataclasses import dataclass
from typing import Annotated, Literal

from kcli.api import DType, itemsize, require_at_least
from kcli.plugins.common import as_pair

WEIGHTS = "pre_conv", "pre_mix", "post_conv", "post_mix"
Pattern = Literal["flat", "peaked", "planted", "offset"]


@dataclass(frozen=True)
class Case:
    batch: Annotated[int, "Sequences."] = 4
    seq_len: Annotated[int, "L: the keys in a sequence."] = 2048
    heads: Annotated[int, "Query heads."] = 16
    kv_heads: Annotated[int | None, "As many as query heads if left out."] = None
    head_dim: Annotated[int, "Size of a head."] = 96
    queries: Annotated[int | None, "Only the last so many, as in decoding; all if left out."] = None
    conv_size: Annotated[int | tuple[int, int], "Of both convolutions: one size, or queries x keys."] = (
        6,
        11,
    )
    pre_conv: Annotated[bool, "Convolve the scores."] = True
    pre_mix: Annotated[bool, "Mix the heads' scores."] = True
    post_conv: Annotated[bool, "Convolve the probabilities."] = True
    post_mix: Annotated[bool, "Mix the heads' probabilities."] = True
    dtype: Annotated[DType, "Of all tensors."] = "bf16"
    pattern: Annotated[
        Pattern,
        "planted: dominant keys at the ends of tiles and sequences. offset: large scores, close together.",
    ] = "flat"
    layout: Annotated[
        Literal["plain", "projected", "sliced"],
        "projected: tokens before heads, as a linear layer leaves them.",
    ] = "plain"
    doc_len: Annotated[int | None, "Pack documents of this length; one a sequence if left out."] = None
    ragged: Annotated[bool, "Documents of random lengths around that, and padding that holds NaN."] = False

    def __post_init__(self) -> None:
        require_at_least(1, self, "batch", "seq_len", "heads", "kv_heads", "head_dim", "queries", "conv_size")
        require_at_least(1, self, "doc_len")
        if self.ragged and self.doc_len is None:
            raise ValueError("--ragged needs --doc-len")
        if self.heads % self.key_heads:
            raise ValueError(f"--kv-heads is {self.kv_heads}, which does not divide the {self.heads} heads")
        if self.rows > self.seq_len:
            raise ValueError(f"--queries is {self.queries}, but must be at most --seq-len {self.seq_len}")
        if self.rows < self.seq_len and self.rows <= self.context:
            raise ValueError(
                f"--queries is {self.queries}, but the convolutions need at least {self.context + 1}"
            )
        if self.kernel[1] % 2 == 0:
            raise ValueError(f"--conv-size is {self.kernel[1]} keys wide, but that must be odd")

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def rows(self) -> int:
        return self.queries or self.seq_len

    @property
    def kernel(self) -> tuple[int, int]:
        return as_pair(self.conv_size)

    @property
    def context(self) -> int:
        """How many earlier queries a row depends on."""
        return (self.pre_conv + self.post_conv) * (self.kernel[0] - 1)


def bytes_moved(case: Case) -> int:
    """q, k, v and the result."""
    vectors = 2 * (case.heads * case.rows + case.key_heads * case.seq_len)
    return case.batch * vectors * case.head_dim * itemsize(case.dtype)


def backward_bytes_moved(case: Case) -> int:
    """q, k, v and the incoming gradient, and the first three's gradients."""
    vectors = 3 * case.heads * case.rows + 4 * case.key_heads * case.seq_len
    return case.batch * vectors * case.head_dim * itemsize(case.dtype)


def flops(case: Case) -> int:
    """Of the two matrix products, which every provider computes. The floor has no convolution or mix."""
    doc_len = case.doc_len or case.seq_len  # ragged documents count as equal ones
    visible = sum(position % doc_len + 1 for position in range(case.seq_len - case.rows, case.seq_len))
    return 4 * case.batch * case.heads * visible * case.head_dim
