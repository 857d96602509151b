"""Moving ids: a program owns one cut of one head, and divides its stretch of the order in place.

Within a round it moves sources, which are the places that the tokens had when they were scored: a cut's
scores then lie side by side. It copies its stretch's sources and scores aside, selects the exact number that
go left, and writes both sides back in the order in which they came, which is ascending.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.top_k import NO_KEY, as_key, choose, find_limit, next_places
from kcli.kernels.runtime.device import COMPILER_OPTIONS, ceil_div
from kcli.kernels.video.layout import BLOCK, BLOCK_TOKENS, own_head
from kcli.kernels.video.reblock.tree import Spans, load_span

_MOVE_TILE = 1024


@triton.jit
def _divide(
    keys_ptr: tl.tensor,
    items_ptr: tl.tensor,
    out_ptr: tl.tensor,
    count: tl.tensor,
    wanted: tl.tensor,
    smallest_at: tl.tensor,
    others_at: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    tl.debug_barrier()  # the keys and items were just written, by other threads too
    limit, ties = find_limit(keys_ptr, count, wanted, TILE)
    taken = tl.zeros([], tl.int32)
    for first in range(0, count, TILE):
        places = first + tl.arange(0, TILE)
        items = tl.load(items_ptr + places, places < count)
        chosen, ties = choose(tl.load(keys_ptr + places, places < count, NO_KEY), limit, ties)
        before, taken = next_places(chosen, taken)
        tl.store(
            out_ptr + tl.where(chosen, smallest_at + before, others_at + places - before),
            items,
            places < count,
        )


@triton.jit(do_not_specialize=["heads_in_all", "blocks", "first_row", "cuts"])
def cut_kernel(
    sources_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    table_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    items_ptr: tl.tensor,
    heads_in_all: tl.tensor,
    blocks: tl.tensor,
    first_row: tl.tensor,
    cuts: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    head, row = own_head(heads_in_all)
    first_block, own_blocks, cut = load_span(table_ptr, first_row + row)
    start, count = (head * blocks + first_block) * BLOCK, own_blocks * BLOCK
    sources_ptr, keys_ptr, items_ptr = sources_ptr + start, keys_ptr + start, items_ptr + start
    scores_ptr += (head * cuts + cut - 1) * blocks * BLOCK
    for first in range(0, count, TILE):
        places = first + tl.arange(0, TILE)
        sources = tl.load(sources_ptr + places, places < count, 0)
        tl.store(keys_ptr + places, tl.load(scores_ptr + sources, places < count), places < count)
        tl.store(items_ptr + places, sources, places < count)
    left = (own_blocks + 1) // 2 * BLOCK
    _divide(keys_ptr, items_ptr, sources_ptr, count, left, 0, left, TILE)


@triton.jit(do_not_specialize=["cells"])
def tail_kernel(
    order_ptr: tl.tensor,
    norms_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    cells: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    start, tail = tl.program_id(0).to(tl.int64) * cells, cells % BLOCK
    for first in range(0, cells, TILE):
        ids = first + tl.arange(0, TILE)
        tl.store(keys_ptr + start + ids, as_key(-tl.load(norms_ptr + start + ids, ids < cells)), ids < cells)
        tl.store(ids_ptr + start + ids, ids, ids < cells)
    _divide(keys_ptr + start, ids_ptr + start, order_ptr + start, cells, tail, cells - tail, 0, TILE)


@triton.jit(do_not_specialize=["heads_in_all", "cells"])
def move_kernel(
    order_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    moved_ptr: tl.tensor,
    heads_in_all: tl.tensor,
    cells: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Moves the ids as their sources were moved, and resets the sources for the next round."""
    head, tile = own_head(heads_in_all)
    places, blocked = tile * TILE + tl.arange(0, TILE), cells // BLOCK * BLOCK
    sources_ptr += head * blocked + places
    sources = tl.where(places < blocked, tl.load(sources_ptr, places < blocked), places)
    ids = tl.load(order_ptr + head * cells + sources, places < cells)
    tl.store(moved_ptr + head * cells + places, ids, places < cells)
    tl.debug_barrier()  # the load and the store may spread the tile over the threads differently
    tl.store(sources_ptr, places, places < blocked)


@triton.jit(do_not_specialize=["heads_in_all", "cells"])
def invert_kernel(
    order_ptr: tl.tensor,
    inverse_ptr: tl.tensor,
    heads_in_all: tl.tensor,
    cells: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    head, tile = own_head(heads_in_all)
    places = tile * TILE + tl.arange(0, TILE)
    ids = tl.load(order_ptr + head * cells + places, places < cells)
    tl.store(inverse_ptr + head * cells + ids, places, places < cells)


def _tile(count: int) -> dict[str, int]:
    """Long cuts are few, so each gets a whole processor. Short ones get a warp, which needs no barriers."""
    tile, warps = (4096, 16) if count > 10240 else (1024, 4) if count > 1280 else (128, 1)
    return {"TILE": tile, "num_warps": warps}


def ascending(like: Tensor, count: int) -> Tensor:
    """int32 [batch, heads, count]."""
    return torch.arange(count, dtype=torch.int32, device=like.device).repeat(*like.shape[:2], 1)


def first_order(norms: Tensor) -> Tensor:
    """int32 [batch, heads, N]: ascending ids, but for the tail, which takes the longest rows."""
    batch, heads, cells = norms.shape
    if cells % BLOCK_TOKENS == 0:
        return ascending(norms, cells)
    order, *aside = (torch.empty_like(norms, dtype=torch.int32) for _ in range(3))
    tail_kernel[(batch * heads,)](order, norms, *aside, cells, **_tile(cells), **COMPILER_OPTIONS)
    return order


def make_cuts(order: Tensor, sources: Tensor, scores: Tensor, table: Tensor, levels: list[Spans]) -> Tensor:
    """The order after a round. `sources` [batch, heads, 64·B] must be ascending, and is left so."""
    batch, heads, cells = order.shape
    aside, moved = (torch.empty_like(sources), torch.empty_like(sources)), torch.empty_like(order)
    for cuts in levels:
        cut_kernel[(cuts.rows * batch * heads,)](
            sources, scores, table, *aside, batch * heads, cells // BLOCK_TOKENS, cuts.first_row,
            scores.shape[2], **_tile(cuts.most_blocks * BLOCK_TOKENS), **COMPILER_OPTIONS,
        )  # fmt: skip
    move_kernel[(batch * heads * ceil_div(cells, _MOVE_TILE),)](
        order, sources, moved, batch * heads, cells, TILE=_MOVE_TILE, **COMPILER_OPTIONS
    )
    return moved


def invert(order: Tensor) -> Tensor:
    batch, heads, cells = order.shape
    inverse = torch.empty_like(order)
    invert_kernel[(batch * heads * ceil_div(cells, _MOVE_TILE),)](
        order, inverse, batch * heads, cells, TILE=_MOVE_TILE, **COMPILER_OPTIONS
    )
    return inverse
