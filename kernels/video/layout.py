"""The block layout, and how tokens are addressed on both sides of it.

In block order a head's video comes first, then the tokens that preceded it, and then those that followed it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.runtime.integers import ceil_div

BLOCK_TOKENS = 64
BLOCK = tl.constexpr(BLOCK_TOKENS)
MAX_HEAD_DIM = 128
_TABLE_COLUMNS = 128
_TABLE_STEP = tl.constexpr(_TABLE_COLUMNS)


@dataclass(frozen=True, eq=False)
class BlockLayout:
    """int32 [batch, heads, N]: perm[position] = id, and inverse[id] = position. Id 0 starts the video."""

    q_perm: Tensor
    q_inverse: Tensor
    k_perm: Tensor
    k_inverse: Tensor
    video_start: int | None = None
    """As `reblock` got it, so that later calls cannot take other tokens for the video."""

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.q_perm, self.q_inverse, self.k_perm, self.k_inverse))


class Video(NamedTuple):
    """Where it lies among the tokens."""

    start: int
    length: int
    key_lens: Tensor | None = None

    @property
    def blocks(self) -> int:
        return self.length // BLOCK_TOKENS

    def of(self, x: Tensor) -> Tensor:
        return x[:, self.start : self.start + self.length]

    def arguments(self) -> dict[str, object]:
        return {"key_lens_ptr": self.key_lens, "video_start": self.start, "video_len": self.length}


class Strides(NamedTuple):
    """The first three are doubled. Triton notices only multiples of 16, and 8 suffices for wide loads."""

    batch: int
    token: int
    head: int
    dim: int
    group: int
    """Query heads that share one of this tensor's."""


def strides_of(x: Tensor, heads: int) -> Strides:
    batch, token, head, dim = x.stride()
    return Strides(2 * batch, 2 * token, 2 * head, dim, heads // max(1, x.shape[2]))


def block_d(x: Tensor) -> int:
    """The head size, padded."""
    return 64 if x.shape[-1] <= 64 else MAX_HEAD_DIM


def head_sizes(x: Tensor) -> dict[str, int]:
    return {"HEAD_DIM": x.shape[-1], "BLOCK_D": block_d(x)}


def padded_blocks(blocks: int) -> int:
    """The width of a table that has a column for each block, so that it can be read in whole tiles."""
    return ceil_div(blocks, _TABLE_COLUMNS) * _TABLE_COLUMNS


@triton.jit
def table_width(blocks: tl.tensor) -> tl.tensor:
    """`padded_blocks`, in a kernel."""
    return tl.cdiv(blocks, _TABLE_STEP) * _TABLE_STEP


@triton.jit
def cta_head(batch_heads: tl.tensor) -> tl.tuple:
    """This CTA's index in batch · heads, and its index among that head's CTAs.

    Adjacent CTAs take adjacent heads, whose rows are usually adjacent in memory.
    """
    return (tl.program_id(0) % batch_heads).to(tl.int64), tl.program_id(0) // batch_heads


@triton.jit
def rows_at(
    x_ptr: tl.tensor, strides: Strides, heads: tl.tensor, head: tl.tensor, ids: tl.tensor, dims: tl.tensor
) -> tl.tensor:
    """Pointers [ids, dims] into a tensor [batch, tokens, heads, D]."""
    x_ptr += head // heads * (strides.batch // 2) + head % heads // strides.group * (strides.head // 2)
    return x_ptr + ids.to(tl.int64)[:, None] * (strides.token // 2) + dims.to(tl.int64) * strides.dim


@triton.jit
def load_rows(
    x_ptr: tl.tensor,
    strides: Strides,
    heads: tl.tensor,
    head: tl.tensor,
    ids: tl.tensor,
    exists: tl.tensor,  # or None, if all do
    dims: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    """[ids, dims], padded with zeros."""
    mask = (dims < HEAD_DIM)[None, :]
    if exists is not None:
        mask = mask & exists[:, None]
    return tl.load(rows_at(x_ptr, strides, heads, head, ids, dims[None, :]), mask, 0.0)


class Sequence(NamedTuple):
    tokens: tl.tensor
    key_len: tl.tensor
    video_start: tl.tensor
    video_len: tl.tensor


@triton.jit
def sequence_of(
    key_lens_ptr: tl.tensor, index: tl.tensor, video_start: tl.tensor, video_len: tl.tensor, tokens: tl.tensor
) -> Sequence:
    """If its keys end before its video does, all its tokens are context, which keeps hidden keys last."""
    key_len = tokens
    if key_lens_ptr is not None:
        key_len = tl.minimum(tl.maximum(tl.load(key_lens_ptr + index), 0), tokens).to(tl.int32)
        video_len = tl.where(key_len < video_start + video_len, 0, video_len)
    return Sequence(tokens, key_len, video_start, video_len)


@triton.jit
def ids_at(perm_ptr: tl.tensor, head: tl.tensor, positions: tl.tensor, sequence: Sequence) -> tl.tuple:
    """The tokens at these positions in block order, and which of them exist."""
    is_video = positions < sequence.video_len
    video = sequence.video_start + tl.load(perm_ptr + head * sequence.video_len + positions, is_video, 0)
    preceding = positions - sequence.video_len
    ids = tl.where(is_video, video, tl.where(preceding < sequence.video_start, preceding, positions))
    return ids, (ids >= 0) & (ids < sequence.tokens)
