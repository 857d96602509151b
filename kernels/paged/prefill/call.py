"""A call's arguments, as both prefill kernels see them. An option that is not used is None."""

from typing import NamedTuple

import triton
import triton.language as tl

from kcli.kernels.paged.cache import CacheStrides, PackedStrides


class Sizes(NamedTuple):
    """The compile-time constants."""

    kv_heads: int
    group: int  # query heads for each KV head
    head_dim: int
    v_head_dim: int
    page_size: int
    block_m: int  # rows in a work item
    block_n: int  # keys in a tile
    block_d: int  # the head sizes, padded
    block_dv: int
    qk_columns: int  # of a Q or K tile: `block_d`, or 192 in the Hopper kernel
    block_batch: int  # sequences that the scheduler looks at together
    part_rows: int  # of a work item, that one group of warps attends for
    page_run: int  # see `gather.page_run`
    l2_tiles: int  # pairs of K and V tiles that stay in L2
    segment_tiles: int  # 0 unless the call is batch-invariant; see segments.py
    causal: bool
    defers_scale: bool  # to the softmax, where it is free. That needs a positive one, and no ALiBi
    approximates_tanh: bool  # where the scores have only 16-bit inputs
    fp8: str | None
    has_fp8_cast: bool
    k_strides: CacheStrides  # see `OuterStrides`
    v_strides: CacheStrides


class Pointers(NamedTuple):
    q: tl.tensor
    k: tl.tensor
    v: tl.tensor
    starts: tl.tensor  # cu_seqlens_q
    lens: tl.tensor
    table: tl.tensor
    out: tl.tensor
    lse: tl.tensor  # [H, tokens], contiguous
    slopes: tl.tensor
    sinks: tl.tensor
    k_scale: tl.tensor
    v_scale: tl.tensor
    mask: tl.tensor
    first_keys: tl.tensor
    workspace: tl.tensor


class OuterStrides(NamedTuple):
    """Of a contiguous cache, whose constant ones are 0. For a paged cache, these are None."""

    page: int | None
    head: int | None


class Strides(NamedTuple):
    q: PackedStrides
    out: PackedStrides
    k: OuterStrides
    v: OuterStrides
    starts: int
    lens: int
    table_page: int
    slopes: int | None
    sinks: int | None
    mask_key: int | None
    first_keys: int | None


class Factors(NamedTuple):
    scale: float
    v_scale: float
    softcap: float | None


class Call(NamedTuple):
    pointers: Pointers
    strides: Strides
    factors: Factors
    tokens: tl.tensor
    batch: tl.tensor
    pages: tl.tensor
    capacity: tl.tensor  # keys that a row of the table holds
    window_left: tl.tensor
    stride_table_batch: tl.tensor
    stride_mask_batch: tl.tensor


# They change from one serving step to the next, and must not each compile a variant.
UNSPECIALISED = Call._fields[3:]


@triton.jit
def filled(like: tl.tensor, value: tl.constexpr) -> tl.tensor:
    """fp32 in the shape of an integer tensor. Unlike `tl.full`, it keeps the layout, as Gluon needs."""
    return (like * 0).to(tl.float32) + value
