"""A decoding case, and the lists of them that are checked and timed."""

import itertools
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
from torch import Tensor

from kcli.api import DType, Model, in_each_dtype, itemsize, require_at_least
from kcli.kernels.decode.arguments import MAX_HEAD_DIM

Lengths = Annotated[Literal["equal", "random", "edges"], "edges: 0, 1, and either side of a page's end."]
Pattern = Annotated[
    Literal["flat", "peaked", "planted"], "planted: dominant keys at the ends of sequences, pages and splits."
]
Layout = Annotated[
    Literal["plain", "transposed-q", "token-major", "sliced"], "How the tensors lie in memory."
]
Scale = Annotated[float | None, "Multiplies q·k; 1/√head-dim if left out."]


@dataclass(frozen=True)
class Case:
    batch: Annotated[int, "Sequences."] = 16
    kv_len: Annotated[int, "Keys in the longest sequence."] = 4096
    heads: Annotated[int, "Query heads."] = 16
    kv_heads: Annotated[int | None, "KV heads; as many as query heads if left out."] = None
    head_dim: Annotated[int, "Size of a head."] = 128
    page_size: Annotated[int, "Tokens in a page."] = 32
    dtype: Annotated[DType, "Of q and the caches."] = "fp16"
    lengths: Lengths = "equal"
    pattern: Pattern = "flat"
    layout: Layout = "plain"
    scale: Scale = None
    return_lse: Annotated[bool, "Also return the log-sum-exp."] = False
    out: Annotated[bool, "Write into a given buffer."] = False

    def __post_init__(self) -> None:
        require_at_least(1, self, "batch", "kv_len", "heads", "kv_heads", "head_dim", "page_size")
        if self.heads % self.cache_heads:
            raise ValueError(f"--kv-heads is {self.kv_heads}, which does not divide --heads {self.heads}")
        if self.head_dim > MAX_HEAD_DIM:
            raise ValueError(f"--head-dim is {self.head_dim}, but must be at most {MAX_HEAD_DIM}")

    @property
    def cache_heads(self) -> int:
        return self.heads if self.kv_heads is None else self.kv_heads


def for_model(model: Model) -> dict[str, Any]:
    return {
        "heads": model.heads,
        "kv_heads": model.kv_heads,
        "head_dim": model.head_dim,
        "dtype": model.dtype,
    }


def sequence_lengths(case: Case) -> Tensor:
    """They depend on the case alone, not on the seed, so that one case is one amount of work."""
    if case.lengths == "random":
        lengths = torch.randint(1, case.kv_len + 1, (case.batch,), generator=torch.Generator().manual_seed(0))
    elif case.lengths == "edges":
        edges = torch.tensor([case.kv_len, 0, 1, case.page_size, case.page_size + 1, case.page_size - 1])
        lengths = edges[torch.arange(case.batch) % len(edges)].clamp_max(case.kv_len)
    else:
        lengths = torch.full((case.batch,), case.kv_len)
    lengths[0] = case.kv_len
    return lengths


def _tokens(case: Case) -> int:
    return case.batch * case.kv_len if case.lengths == "equal" else int(sequence_lengths(case).sum())


def bytes_moved(case: Case) -> int:
    vectors = 2 * _tokens(case) * case.cache_heads + 2 * case.batch * case.heads  # K and V; q and out
    return vectors * case.head_dim * itemsize(case.dtype)


def flops(case: Case) -> int:
    return 4 * _tokens(case) * case.heads * case.head_dim


VERIFY_CASES = [
    *in_each_dtype(
        Case(2, 17, 4, 2, 64, 16),
        Case(6, 65, 2, 1, 32, 16, lengths="edges", pattern="planted", return_lse=True, out=True),
        Case(1, 1000, 32, 2, 128, 16, pattern="planted", layout="token-major", return_lse=True),
        Case(2, 300, 7, 1, 80, 5, lengths="random", pattern="peaked", layout="sliced", out=True),
        Case(1, 130, 40, 1, 256, 1, pattern="planted", layout="transposed-q", scale=0.1),
    ),
    Case(),
    Case(pattern="planted", dtype="bf16"),
    Case(1, 32768, 32, 8, page_size=16, pattern="planted", return_lse=True),
    Case(32, 4096, 28, 4, page_size=16, dtype="bf16", lengths="random", pattern="peaked"),
]

_COLOSSALAI_GRID = [
    Case(batch, pages * page_size, 16, 16 // group, 128, page_size, lengths=lengths, layout="transposed-q")
    for batch, page_size, pages, group in itertools.product((4, 7, 32), (16, 32, 64), (8, 32), (1, 2, 16))
    for lengths in ("equal", "random")
]
FULL_CASES = [
    *_COLOSSALAI_GRID,
    *in_each_dtype(
        Case(3, 200, 10, 2, 96, 7, lengths="random", pattern="planted"),
        Case(2, 200, 2, 2, 192, 128, lengths="random", pattern="peaked", return_lse=True),
        Case(1, 700, 128, 1, 16, 48, pattern="planted", layout="sliced"),
        Case(8, 8192, 32, 8, 128, 16, lengths="random", pattern="planted", return_lse=True),
    ),
    Case(64, 16384, 32, 8, page_size=16, dtype="bf16", pattern="planted"),
]

BENCH_CASES = [
    *(Case(kv_len=kv_len) for kv_len in (256, 1024, 4096, 8192)),
    Case(1, 32768, 32, 8, page_size=16),
    Case(64, 4096, 32, 8, page_size=16),
    Case(32, 8192, 32, 8, page_size=16, lengths="random"),
    Case(32, 2048, 16, 1),
]
CPU_BENCH_CASES = [Case(batch=4, kv_len=256)]
