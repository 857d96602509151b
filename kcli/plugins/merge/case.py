"""A merge's case, and the lists of them that are checked and timed."""

import itertools
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from kcli.api import DType, Grid, Model, in_each_dtype, itemsize, require_at_least

LSE_BYTES = 4


@dataclass(frozen=True)
class State:
    """What the cases of both merges share."""

    tokens: Annotated[int, "Query tokens."] = 4096
    heads: Annotated[int, "Query heads."] = 32
    head_dim: Annotated[int, "Size of a head."] = 128
    dtype: Annotated[DType, "Of the states' outputs."] = "bf16"
    empty: Annotated[
        Literal["none", "tenth", "garbage"],
        "tenth: that share of each state's LSEs is +inf, one state a row. garbage: ±inf anywhere, over NaN.",
    ] = "tenth"
    pattern: Annotated[Literal["flat", "peaked"], "peaked: LSEs far from zero and from each other."] = "flat"
    layout: Annotated[Literal["plain", "transposed", "sliced"], "How the tensors lie in memory."] = "plain"

    def __post_init__(self) -> None:
        require_at_least(1, self, "tokens", "heads", "head_dim")

    @property
    def token_bytes(self) -> int:
        return self.heads * (self.head_dim * itemsize(self.dtype) + LSE_BYTES)


@dataclass(frozen=True)
class Case(State):
    in_place: Annotated[bool, "Write over the prefix's output and LSE."] = False
    prefix_tokens: Annotated[int | None, "Tokens from this one on have no prefix."] = None
    fp8: Annotated[bool, "Scale the output into fp8 e4m3."] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(0, self, "prefix_tokens")
        if self.fp8 and self.in_place:
            raise ValueError("--fp8 changes the output's dtype, so it cannot go with --in-place")


def for_model(model: Model) -> dict[str, Any]:
    return {"heads": model.heads, "head_dim": model.head_dim, "dtype": model.dtype}


def bytes_moved(case: Case) -> int:
    prefix_tokens = case.tokens if case.prefix_tokens is None else min(case.prefix_tokens, case.tokens)
    written = case.heads * (case.head_dim + LSE_BYTES) if case.fp8 else case.token_bytes
    return (prefix_tokens + case.tokens) * case.token_bytes + case.tokens * written


VERIFY_CASES = [
    *in_each_dtype(
        Case(1, 1, 1, empty="none"),
        Case(37, 6, 96),
        Case(1100, 2, 64),  # many tiles, and no option
        Case(29, 5, 192, empty="garbage", in_place=True, prefix_tokens=20),
        Case(50, 3, 33, empty="garbage", pattern="peaked", layout="sliced"),
        Case(21, 8, 64, empty="garbage", layout="transposed", prefix_tokens=9, fp8=True),
    ),
    Case(),
    Case(4099, 16, 192, "fp16", "garbage", in_place=True),
    Case(pattern="peaked", prefix_tokens=3000, fp8=True),
]

SWEEP: Grid = {"tokens": [64, 256, 1024, 4096, 16384]}
VLLM_GRID: Grid = {
    "tokens": (256, 512, 613, 1024, 1536, 4096),
    "heads": (4, 8, 16, 32, 48, 64),
    "head_dim": (32, 48, 64, 96, 128, 256),
    "dtype": ("fp16", "fp32", "bf16"),
}
FULL_CASES = [
    *itertools.starmap(Case, itertools.product(*VLLM_GRID.values())),
    *in_each_dtype(
        Case(300, 128, 512, empty="garbage", pattern="peaked", in_place=True),
        Case(7, 3, 5000, layout="sliced", in_place=True),
        Case(1000, 7, 80, empty="garbage", layout="sliced", prefix_tokens=0, fp8=True),
    ),
]

BENCH_CASES = [
    Case(256, 4, 32, "fp16"),
    Case(256, 16, 128, "fp16"),
    Case(1536, 16, 48, "fp32"),
    Case(613, 48, 96),
    Case(1024, 32, 128),
    Case(4096, 64, 64, "fp16"),
    Case(),
    Case(fp8=True),
]
CPU_BENCH_CASES = [Case(256, 16)]
