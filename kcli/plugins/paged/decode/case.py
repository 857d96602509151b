"""A decoding case, and the work that it is."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
from torch import Tensor

from kcli.api import DType, itemsize, option_name, require_at_least
from kcli.kernels.paged.cache import CHUNK_BYTES, MAX_HEAD_DIM

Lengths = Annotated[
    Literal["equal", "random", "edges", "ragged"] | tuple[int, ...],
    "edges: 0, 1, and either side of a page's end. ragged: one long sequence, the others up to 1/16 of it. "
    "Exact ones, such as 17x4096x300, also set the batch and the longest.",
]
Pattern = Annotated[
    Literal["flat", "peaked", "planted"], "planted: dominant keys at the ends of sequences, pages and splits."
]
Layout = Annotated[
    Literal["plain", "transposed-q", "token-major", "sliced"], "How the tensors lie in memory."
]
Scale = Annotated[float | None, "Multiplies q·k; 1/√head-dim if left out."]
WindowLeft = Annotated[int | None, "A query sees only this many keys before its own."]
Softcap = Annotated[float | None, "Bounds the scores, by a tanh."]
Alibi = Annotated[bool, "Lower each score by its head's slope times the distance."]
Sinks = Annotated[bool, "Give each head one more score, without a value."]
KvDtype = Annotated[Literal["e4m3", "e5m2"] | None, "Keep the caches in this fp8 format."]
VHeadDim = Annotated[int | None, "Size of a head of V, and of the output; --head-dim if left out."]
BadPages = Annotated[bool, "Put page ids outside the cache within the lengths."]


@dataclass(frozen=True)
class Case:
    batch: Annotated[int, "Sequences."] = 16
    kv_len: Annotated[int, "Keys in the longest sequence."] = 4096
    heads: Annotated[int, "Query heads."] = 16
    kv_heads: Annotated[int | None, "KV heads; as many as query heads if left out."] = None
    head_dim: Annotated[int, "Size of a head."] = 128
    page_size: Annotated[int, "Tokens in a page."] = 32
    dtype: Annotated[DType, "Of q, and of the caches unless they are fp8."] = "fp16"
    lengths: Lengths = "equal"
    pattern: Pattern = "flat"
    layout: Layout = "plain"
    scale: Scale = None
    return_lse: Annotated[bool, "Also return the log-sum-exp."] = False
    out: Annotated[bool, "Write into a given buffer."] = False
    new_tokens: Annotated[int, "Queries in each sequence, as in speculative decoding."] = 1
    window_left: WindowLeft = None
    softcap: Softcap = None
    alibi: Alibi = False
    sinks: Sinks = False
    kv_dtype: KvDtype = None
    append: Annotated[bool, "First write the new tokens' keys and values, with append_kv."] = False
    interface: Annotated[
        Literal["kcli", "colossalai", "colossalai-chunked"],
        "colossalai: call flash_decoding_attention; chunked: with its newer layout of K.",
    ] = "kcli"
    bad_pages: BadPages = False
    v_head_dim: VHeadDim = None

    def __post_init__(self) -> None:
        take_exact_lengths(self, "kv_len")
        require_at_least(
            1,
            self,
            "batch",
            "kv_len",
            "heads",
            "kv_heads",
            "head_dim",
            "v_head_dim",
            "page_size",
            "new_tokens",
        )
        require_at_least(0, self, "window_left")
        if self.heads % self.key_heads:
            raise ValueError(f"--kv-heads is {self.kv_heads}, which does not divide --heads {self.heads}")
        for name, size in (("--head-dim", self.head_dim), ("--v-head-dim", self.value_dim)):
            if size > MAX_HEAD_DIM:
                raise ValueError(f"{name} is {size}, but must be at most {MAX_HEAD_DIM}")
        if self.softcap is not None and self.softcap <= 0:
            raise ValueError(f"--softcap is {self.softcap}, but must be positive")
        if self.interface != "kcli":
            self._check_colossalai()

    def _check_colossalai(self) -> None:
        for name in ("return_lse", "window_left", "softcap", "sinks", "kv_dtype", "append", "v_head_dim"):
            if getattr(self, name) is not getattr(Case, name):
                raise ValueError(f"{option_name(name)} cannot go with --interface {self.interface}")
        chunk = CHUNK_BYTES // itemsize(self.dtype)
        if self.interface == "colossalai-chunked" and self.head_dim % chunk:
            raise ValueError(f"--head-dim is {self.head_dim}, but a chunked K needs a multiple of {chunk}")

    @property
    def key_heads(self) -> int:
        return self.heads if self.kv_heads is None else self.kv_heads

    @property
    def value_dim(self) -> int:
        return self.head_dim if self.v_head_dim is None else self.v_head_dim


def take_exact_lengths(case: Any, longest: str) -> None:
    """For a frozen case's `__post_init__`: they set its batch, and the field that `longest` names."""
    if isinstance(case.lengths, str):
        return
    require_at_least(0, case, "lengths")
    if not any(case.lengths):
        raise ValueError("--lengths are all 0, but one must be at least 1")
    for name, value in (("batch", len(case.lengths)), (longest, max(case.lengths))):
        if getattr(case, name) not in (value, getattr(type(case), name)):
            raise ValueError(f"{option_name(name)} is {getattr(case, name)}, but --lengths make it {value}")
        object.__setattr__(case, name, value)


def sequence_lengths(case: Case) -> Tensor:
    """They depend on the case alone, not on the seed, so that one case is one amount of work."""
    if not isinstance(case.lengths, str):
        return torch.tensor(case.lengths)
    if case.lengths in ("random", "ragged"):
        most = case.kv_len if case.lengths == "random" else max(1, case.kv_len // 16)
        lengths = torch.randint(1, most + 1, (case.batch,), generator=torch.Generator().manual_seed(0))
    elif case.lengths == "edges":
        edges = torch.tensor([case.kv_len, 0, 1, case.page_size, case.page_size + 1, case.page_size - 1])
        lengths = edges[torch.arange(case.batch) % len(edges)].clamp_max(case.kv_len)
    else:
        lengths = torch.full((case.batch,), case.kv_len)
    lengths[0] = case.kv_len
    return lengths


def _visible_keys(case: Case) -> int:
    """In all sequences together."""
    longest = case.kv_len
    if case.window_left is not None:
        longest = min(longest, case.window_left + case.new_tokens)
    if case.lengths == "equal":
        return case.batch * longest
    return int(sequence_lengths(case).clamp_max(longest).sum())


def bytes_moved(case: Case) -> int:
    cache_bytes, new_bytes = itemsize(case.kv_dtype or case.dtype), itemsize(case.dtype)
    new_token = case.heads * new_bytes + case.append * case.key_heads * (new_bytes + cache_bytes)
    a_channel = _visible_keys(case) * case.key_heads * cache_bytes + case.batch * case.new_tokens * new_token
    return a_channel * (case.head_dim + case.value_dim)  # K and q; V and out


def flops(case: Case) -> int:
    return 2 * _visible_keys(case) * case.new_tokens * case.heads * (case.head_dim + case.value_dim)
