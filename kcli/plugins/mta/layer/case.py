"""A case of the whole multi-token attention, and the lists of them that are checked and timed."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal, get_args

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


MIXES_ALONE = Case(pre_conv=False, post_conv=False)
DECODING = Case(queries=11)

_INTERPRETED_DTYPES: tuple[DType, ...] = "fp16", "fp32"
_TINY = Case(1, 5, 4, 2, 8, conv_size=(2, 3), pattern="planted", layout="projected")
_SHORT_Q = replace(MIXES_ALONE, batch=2, seq_len=67, heads=2, head_dim=24, queries=5, layout="sliced")

VERIFY_CASES = [
    *(replace(case, dtype=dtype) for case in (_TINY, _SHORT_Q) for dtype in _INTERPRETED_DTYPES),
    replace(_TINY, seq_len=9, pattern="offset", dtype="fp16"),
    *(
        replace(_TINY, seq_len=6, heads=2, dtype=dtype, pattern="flat", doc_len=2)
        for dtype in get_args(DType)
    ),
    replace(_SHORT_Q, dtype="fp16", doc_len=2, ragged=True),
    # Many tiles of keys. The interpreter takes a minute for a few hundred queries.
    Case(1, 1100, 1, None, 16, 4, conv_size=(2, 3), dtype="fp16", pattern="peaked"),
    replace(_TINY, seq_len=200, heads=16, kv_heads=4, head_dim=32, conv_size=(3, 5)),
    replace(_TINY, seq_len=200, heads=16, kv_heads=4, head_dim=32, conv_size=(3, 5), pattern="offset"),
    replace(_SHORT_Q, heads=16),
    Case(2, 1000, pattern="planted"),
    Case(2, 1000, doc_len=150, ragged=True),
    replace(MIXES_ALONE, batch=2, seq_len=1024, kv_heads=4, dtype="fp16", pattern="peaked"),
    DECODING,
]

FULL_CASES = [
    Case(1, 1, 2, None, 8, dtype="fp16"),
    Case(1, 4, 1, None, 16, pre_mix=False, post_mix=False, dtype="fp16", pattern="peaked"),
    Case(1, 20, 2, 1, 40, conv_size=(3, 19), post_conv=False, dtype="fp32"),
    Case(1, 270, 2, None, 16, 14, pre_conv=False, dtype="fp16", pattern="planted"),
    Case(),
    MIXES_ALONE,
    Case(2, 1000, pattern="offset"),
    replace(MIXES_ALONE, batch=2, seq_len=1000, dtype="fp16", pattern="offset"),
    Case(1, 4100, 7, None, 64, pattern="planted"),  # several bands
    Case(3, 2048, 10, 2, 128, 700, dtype="fp16", pattern="peaked", layout="projected"),
    Case(1, 1500, 16, 4, 64, dtype="fp32", pattern="planted"),
    Case(1, 777, 32, 8, 128, conv_size=(8, 13), layout="sliced"),
    Case(1, 512, 64, 8, 256, conv_size=(2, 9)),
    Case(2, 1024, pre_conv=False, pre_mix=False, post_conv=False, post_mix=False, pattern="peaked"),
    replace(DECODING, batch=1, seq_len=32768, pattern="planted"),
    Case(1, 32768),
    Case(doc_len=256),
    Case(2, 1000, pattern="offset", doc_len=333),
    Case(2, 300, 4, 2, 32, dtype="fp32", doc_len=3, ragged=True),
    Case(1, 9000, 16, 4, 64, pattern="peaked", doc_len=1500, ragged=True),  # several bands
    replace(DECODING, batch=3, seq_len=9000, doc_len=3000, ragged=True),
]

BENCH_CASES = [
    Case(),
    MIXES_ALONE,
    Case(doc_len=256),
    Case(16, 512),
    Case(1, 8192),
    Case(1, 32768),
    DECODING,
    replace(DECODING, batch=1, seq_len=32768),
]
CPU_BENCH_CASES = [Case(1, 128, 4)]
