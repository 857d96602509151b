"""A merge's case, and the work that it is."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from kcli.api import DType, Model, itemsize, require_at_least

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
