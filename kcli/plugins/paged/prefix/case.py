"""A case of decoding behind a shared prefix, and the work that it is."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated

from kcli.api import DType, itemsize, require_at_least
from kcli.kernels.paged.prefix.launch import MAX_PREFIX_HEAD_DIM
from kcli.plugins.paged.decode import case as decode


@dataclass(frozen=True)
class Case:
    batch: Annotated[int, "Sequences."] = 64
    prefix_len: Annotated[int, "Keys that all share; a whole number of pages."] = 8192
    suffix_len: Annotated[int, "The most keys that a sequence has of its own."] = 256
    heads: Annotated[int, "Query heads."] = 32
    kv_heads: Annotated[int, "KV heads."] = 8
    head_dim: Annotated[int, "Size of a head."] = 128
    page_size: Annotated[int, "Tokens in a page."] = 16
    dtype: Annotated[DType, "Of q and the caches."] = "fp16"
    lengths: decode.Lengths = "equal"
    pattern: decode.Pattern = "flat"
    layout: decode.Layout = "plain"
    scale: decode.Scale = None
    return_lse: Annotated[bool, "Also return the log-sum-exp."] = False

    def __post_init__(self) -> None:
        decode.take_exact_lengths(self, "suffix_len")
        require_at_least(0, self, "prefix_len")
        require_at_least(1, self, "suffix_len")
        if self.head_dim > MAX_PREFIX_HEAD_DIM:
            raise ValueError(f"--head-dim is {self.head_dim}, but must be at most {MAX_PREFIX_HEAD_DIM}")
        if self.prefix_len % self.suffixes.page_size:  # which checks the fields that they share
            raise ValueError(
                f"--prefix-len is {self.prefix_len}, but must be a multiple of --page-size {self.page_size}"
            )

    @property
    def suffixes(self) -> decode.Case:
        shared = dataclasses.asdict(self)
        del shared["prefix_len"]
        return decode.Case(kv_len=shared.pop("suffix_len"), **shared)

    @property
    def unshared(self) -> decode.Case:
        return dataclasses.replace(self.suffixes, kv_len=self.prefix_len + self.suffix_len, lengths="equal")


def bytes_moved(case: Case) -> int:
    prefix = 2 * case.prefix_len * case.kv_heads * case.head_dim * itemsize(case.dtype)
    return prefix + decode.bytes_moved(case.suffixes)


def flops(case: Case) -> int:
    return 4 * case.batch * case.prefix_len * case.heads * case.head_dim + decode.flops(case.suffixes)
