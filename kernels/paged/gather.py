"""Reading a tile of a paged cache. A tile is a run of positions, so it spans pages of any size."""

import triton
import triton.language as tl

from kcli.kernels.common.fp8 import from_fp8


@triton.jit
def _page_of(table: tl.tuple, keys: tl.tensor, end_key: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    row_ptr, stride = table
    return tl.load(
        row_ptr + (tl.cast(keys, tl.uint32) // PAGE_SIZE).to(tl.int64) * stride, keys < end_key, -1
    )


@triton.jit
def find_pages(table: tl.tuple, first_key: tl.tensor, end_key: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """For each key of the tile. `table` is a sequence's row and its stride."""
    places = tl.arange(0, SIZES.keys)
    RUN: tl.constexpr = SIZES.run
    if RUN:  # a scalar load for each run of keys; the other way needs a pipeline stage of its own
        page = tl.zeros_like(places) + _page_of(table, first_key, end_key, SIZES.page_size)
        for offset in tl.static_range(RUN, places.shape[0], RUN):
            later_page = _page_of(table, first_key + offset, end_key, SIZES.page_size)
            page = tl.where(places >= offset, later_page, page)
    else:
        page = _page_of(table, first_key + places, end_key, SIZES.page_size)
    return page


@triton.jit
def widen(stored: tl.tensor, dtype: tl.constexpr, FP8: tl.constexpr, HAS_FP8_CAST: tl.constexpr) -> tl.tensor:
    """Of pairs of fp8 channels, this takes the first."""
    if FP8 is not None:
        stored = from_fp8(stored.to(tl.uint8), FP8, HAS_FP8_CAST).to(dtype)
    return stored
