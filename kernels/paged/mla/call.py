"""A call's arguments, as the MLA kernels see them. An option that is not used is None."""

from typing import NamedTuple

import triton
import triton.language as tl

from kcli.kernels.common.fp8 import load_scale
from kcli.kernels.paged.cache import CacheStrides, TokenStrides
from kcli.kernels.paged.decode.epilogue import Queries, queries_at


class Sizes(NamedTuple):
    """The compile-time constants. MLA is decoding with one KV head, and keeps the decoder's names."""

    group: int  # all heads
    v_head_dim: int  # the latent channels
    rotary_dim: int
    page_size: int
    block_m: int  # rows in a CTA, padded for the tensor cores
    partial_rows: int  # the same, padded only to a power of two
    block_n: int  # keys in a tile
    block_dv: int  # the two widths, padded
    block_rotary: int
    block_batch: int  # sequences that are scheduled together
    page_run: int  # see `gather.page_run`
    several_tokens: bool
    defers_scale: bool  # to the softmax, where it is free. That needs a positive one
    fp8: str | None
    has_fp8_cast: bool
    cache_strides: CacheStrides  # the page's is 0 for a contiguous cache
    kv_heads: int = 1


class Pointers(NamedTuple):
    q: tl.tensor
    q_rotary: tl.tensor  # None if those channels follow q's latent ones
    cache: tl.tensor
    lens: tl.tensor
    table: tl.tensor
    out: tl.tensor
    lse: tl.tensor  # [H, B·T], contiguous
    kv_scale: tl.tensor
    workspace: tl.tensor  # None if grid axis 1 has one CTA


class Strides(NamedTuple):
    q: TokenStrides
    q_rotary: TokenStrides
    out: TokenStrides
    page: int | None  # of a contiguous cache
    lens: int
    table_page: int
    end: None = None  # see `Call`


class Call(NamedTuple):
    pointers: Pointers
    strides: Strides
    scale: tl.tensor  # of the scores, with `kv_factor` in it
    kv_factor: tl.tensor  # the cache's scale, if it was given as a number
    tokens: tl.tensor
    batch: tl.tensor
    pages: tl.tensor
    capacity: tl.tensor  # keys that a row of the table holds
    stride_table_batch: tl.tensor
    end: None  # Triton 3.6 loses a nested tuple's strides of 1, unless a constant follows it


# They change from one serving step to the next, and must not each compile a variant.
UNSPECIALISED = Call._fields[5:-1]


@triton.jit
def with_kv_scale(factor: tl.tensor, call: Call) -> tl.tensor:
    return factor if call.pointers.kv_scale is None else factor * load_scale(call.pointers.kv_scale)


@triton.jit
def row_pointers(
    base_ptr: tl.tensor, strides: TokenStrides, sequence: tl.tensor, queries: Queries, dims: tl.tensor
) -> tl.tensor:
    """[rows, dims] of q or the output."""
    base_ptr += (
        sequence * strides.batch + queries.token.to(tl.int64) * strides.token + queries.head * strides.head
    )
    return base_ptr[:, None] + dims.to(tl.int64) * strides.dim


@triton.jit
def load_q(
    call: Call,
    sequence: tl.tensor,
    rows: tl.tensor,
    dims: tl.tensor,
    ROTARY: tl.constexpr,
    SIZES: tl.constexpr,
) -> tl.tensor:
    """[rows, dims] of its latent or its rotary part."""
    queries = queries_at(rows, call.tokens, SIZES)
    if ROTARY and call.pointers.q_rotary is not None:
        pointers = row_pointers(call.pointers.q_rotary, call.strides.q_rotary, sequence, queries, dims)
    else:
        pointers = row_pointers(
            call.pointers.q, call.strides.q, sequence, queries, dims + (SIZES.v_head_dim if ROTARY else 0)
        )
    return tl.load(
        pointers, queries.exists[:, None] & (dims < (SIZES.rotary_dim if ROTARY else SIZES.v_head_dim)), 0.0
    )
