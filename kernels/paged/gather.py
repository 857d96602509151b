"""Gathering a tile of K or V from a paged cache. A tile is a run of keys, so pages may have any size."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from kcli.kernels.common.fp8 import from_fp8

_MIN_PAGE_RUN = 16


class BlockTable(NamedTuple):
    """One sequence's row of the block table."""

    row_ptr: tl.tensor
    stride: tl.tensor
    pages: tl.tensor  # in the cache


class Slots(NamedTuple):
    """Where a tile's keys lie in the cache."""

    page: tl.tensor  # [keys, 1]
    slot: tl.tensor  # [keys, 1]
    is_valid: tl.tensor  # [keys]


def page_run(page_size: int, block_n: int) -> int:
    """How many consecutive keys of a tile always share a page; 0 if too few to pay for scalar loads."""
    run = math.gcd(page_size, block_n)
    return run if run >= _MIN_PAGE_RUN else 0


@triton.jit
def in_cache(page: tl.tensor, pages: tl.tensor) -> tl.tensor:
    return (page >= 0) & (page < pages)


@triton.jit
def load_page_ids(
    table: BlockTable, keys: tl.tensor, end_key: tl.tensor, PAGE_SIZE: tl.constexpr
) -> tl.tensor:
    # Unsigned division is cheaper.
    pointers = table.row_ptr + (tl.cast(keys, tl.uint32) // PAGE_SIZE).to(tl.int64) * table.stride
    return tl.load(pointers) if end_key is None else tl.load(pointers, keys < end_key, -1)


@triton.jit
def locate_tile(
    table: BlockTable,
    tile: tl.tensor,
    first_key: tl.tensor,
    end_key: tl.tensor,
    BLOCK_N: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_RUN: tl.constexpr = 0,
) -> Slots:
    """A key is valid if it lies in [first_key, end_key), on a page of the cache.

    `first_key` may be None. With `end_key` None, nothing is masked: the caller has checked the whole tile.
    """
    offsets = tl.arange(0, BLOCK_N)
    keys = tile * BLOCK_N + offsets
    if PAGE_RUN:  # one scalar load a run; a vector of page ids needs a pipeline stage of its own
        page = tl.zeros_like(offsets) + load_page_ids(table, tile * BLOCK_N, end_key, PAGE_SIZE)
        for start in tl.static_range(PAGE_RUN, BLOCK_N, PAGE_RUN):
            later_page = load_page_ids(table, tile * BLOCK_N + start, end_key, PAGE_SIZE)
            page = tl.where(offsets >= start, later_page, page)
    else:
        page = load_page_ids(table, keys, end_key, PAGE_SIZE)
    if end_key is None:
        is_valid = tl.full([BLOCK_N], True, tl.int1)
    else:
        is_valid = in_cache(page, table.pages) & (keys < end_key)
    if first_key is not None:
        is_valid &= keys >= first_key
    return Slots(page.to(tl.int64)[:, None], (keys.to(tl.uint32) % PAGE_SIZE).to(tl.int64)[:, None], is_valid)


@triton.jit
def apply_key_mask(slots: Slots, keys: tl.tensor, row_ptr: tl.tensor, stride: tl.tensor) -> Slots:
    """The keys that this row of the mask hides are no longer valid."""
    is_shown = tl.load(row_ptr + keys.to(tl.int64) * stride, slots.is_valid, 0) != 0
    return Slots(slots.page, slots.slot, is_shown)


@triton.jit
def gather_tile(
    head_ptrs: tl.tensor, strides: tl.tuple, slots: Slots, has_dim: tl.tensor, stride_page: tl.tensor = None
) -> tl.tensor:
    """[keys, channels], with zeros where not valid. `head_ptrs` [1, channels] point into page 0, slot 0.

    `stride_page` replaces the constant one, for a contiguous cache.
    """
    offsets = slots.page * (strides.page if stride_page is None else stride_page) + slots.slot * strides.slot
    return tl.load(head_ptrs + offsets, slots.is_valid[:, None] & has_dim, 0)


@triton.jit
def upcast(
    stored: tl.tensor, dtype: tl.constexpr, FP8: tl.constexpr, HAS_FP8_CAST: tl.constexpr
) -> tl.tensor:
    """An fp8 tile in `dtype`, not yet scaled. Of a 16-bit pair of channels, this takes the low byte."""
    if FP8 is not None:
        stored = from_fp8(stored.to(tl.uint8), FP8, HAS_FP8_CAST).to(dtype)
    return stored


@triton.jit
def first_invalid_key(
    table: BlockTable, begin: tl.tensor, end: tl.tensor, PAGE_SIZE: tl.constexpr
) -> tl.tensor:
    """Where the first page outside the cache begins, or else `end`."""
    BLOCK_PAGES: tl.constexpr = 256
    end_column = tl.cdiv(end, PAGE_SIZE)
    invalid = tl.full([BLOCK_PAGES], end_column, tl.int32)
    for first in tl.range(begin // PAGE_SIZE, end_column, BLOCK_PAGES, num_stages=1):
        columns = first + tl.arange(0, BLOCK_PAGES)
        page = tl.load(table.row_ptr + columns.to(tl.int64) * table.stride, columns < end_column, -1)
        invalid = tl.where(in_cache(page, table.pages), invalid, tl.minimum(invalid, columns))
    return tl.minimum(tl.min(invalid) * PAGE_SIZE, end)
