"""The cuts: a CTA owns one cut of one head, and partitions its range of the order in place.

Within a round it permutes `sources`, the positions that the tokens had when they were scored, so that a cut's
scores are contiguous. It copies its range's sources and scores to scratch, radix-selects the exact number
that go left, and writes both sides back. The partition is stable, so each side stays ascending.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.top_k import NO_KEY, compact_offsets, radix_key, radix_select, select
from kcli.kernels.runtime.config import configured
from kcli.kernels.runtime.integers import ceil_div, next_power_of_2
from kcli.kernels.runtime.launch import compiler_options
from kcli.kernels.video.layout import BLOCK, BLOCK_TOKENS, cta_head
from kcli.kernels.video.reblock.config import PermuteConfig, cut_config
from kcli.kernels.video.reblock.tree import Spans, load_span


@triton.jit
def _partition(
    keys_ptr: tl.tensor,
    items_ptr: tl.tensor,
    out_ptr: tl.tensor,
    count: tl.tensor,
    k: tl.tensor,
    smallest_at: tl.tensor,
    others_at: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """The items with the k smallest keys go to `smallest_at`, and the rest to `others_at`."""
    tl.debug_barrier()  # the keys and items were just written, by other threads too
    threshold, ties = radix_select(keys_ptr, count, k, TILE)
    taken = tl.zeros([], tl.int32)
    for first in range(0, count, TILE):
        positions = first + tl.arange(0, TILE)
        items = tl.load(items_ptr + positions, positions < count)
        chosen, ties = select(tl.load(keys_ptr + positions, positions < count, NO_KEY), threshold, ties)
        before, taken = compact_offsets(chosen, taken)
        tl.store(
            out_ptr + tl.where(chosen, smallest_at + before, others_at + positions - before),
            items,
            positions < count,
        )


@triton.jit(do_not_specialize=["batch_heads", "blocks", "first_row", "cuts"])
def cut_kernel(
    sources_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    table_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    items_ptr: tl.tensor,
    batch_heads: tl.tensor,
    blocks: tl.tensor,
    first_row: tl.tensor,
    cuts: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    head, row = cta_head(batch_heads)
    first_block, cut_blocks, cut = load_span(table_ptr, first_row + row)
    start, count = (head * blocks + first_block) * BLOCK, cut_blocks * BLOCK
    sources_ptr, keys_ptr, items_ptr = sources_ptr + start, keys_ptr + start, items_ptr + start
    scores_ptr += (head * cuts + cut - 1) * blocks * BLOCK
    for first in range(0, count, TILE):
        positions = first + tl.arange(0, TILE)
        sources = tl.load(sources_ptr + positions, positions < count, 0)
        tl.store(keys_ptr + positions, tl.load(scores_ptr + sources, positions < count), positions < count)
        tl.store(items_ptr + positions, sources, positions < count)
    left = (cut_blocks + 1) // 2 * BLOCK
    _partition(keys_ptr, items_ptr, sources_ptr, count, left, 0, left, TILE)


@triton.jit(do_not_specialize=["video_len"])
def tail_kernel(
    order_ptr: tl.tensor,
    norms_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    video_len: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    start, tail = tl.program_id(0).to(tl.int64) * video_len, video_len % BLOCK
    for first in range(0, video_len, TILE):
        ids = first + tl.arange(0, TILE)
        tl.store(
            keys_ptr + start + ids,
            radix_key(-tl.load(norms_ptr + start + ids, ids < video_len)),
            ids < video_len,
        )
        tl.store(ids_ptr + start + ids, ids, ids < video_len)
    _partition(
        keys_ptr + start, ids_ptr + start, order_ptr + start, video_len, tail, video_len - tail, 0, TILE
    )


@triton.jit(do_not_specialize=["batch_heads", "video_len"])
def move_kernel(
    order_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    moved_ptr: tl.tensor,
    batch_heads: tl.tensor,
    video_len: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Moves the ids as their sources were moved, and resets the sources for the next round."""
    head, tile = cta_head(batch_heads)
    positions, blocked = tile * TILE + tl.arange(0, TILE), video_len // BLOCK * BLOCK
    sources_ptr += head * blocked + positions
    sources = tl.where(positions < blocked, tl.load(sources_ptr, positions < blocked), positions)
    ids = tl.load(order_ptr + head * video_len + sources, positions < video_len)
    tl.store(moved_ptr + head * video_len + positions, ids, positions < video_len)
    tl.debug_barrier()  # the load and the store may spread the tile over the threads differently
    tl.store(sources_ptr, positions, positions < blocked)


@triton.jit(do_not_specialize=["batch_heads", "video_len"])
def invert_kernel(
    order_ptr: tl.tensor,
    inverse_ptr: tl.tensor,
    batch_heads: tl.tensor,
    video_len: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    head, tile = cta_head(batch_heads)
    positions = tile * TILE + tl.arange(0, TILE)
    ids = tl.load(order_ptr + head * video_len + positions, positions < video_len)
    tl.store(inverse_ptr + head * video_len + ids, positions, positions < video_len)


def ascending(like: Tensor, count: int) -> Tensor:
    """int32 [batch, heads, count]."""
    return torch.arange(count, dtype=torch.int32, device=like.device).repeat(*like.shape[:2], 1)


def first_order(norms: Tensor) -> Tensor:
    """int32 [batch, heads, N]: ascending ids, with the N mod 64 tokens of the largest norm last."""
    batch, heads, video_len = norms.shape
    if video_len % BLOCK_TOKENS == 0:
        return ascending(norms, video_len)
    order, keys, ids = (torch.empty_like(norms, dtype=torch.int32) for _ in range(3))
    config = cut_config(video_len, norms.device)
    tail_kernel[(batch * heads,)](
        order, norms, keys, ids, video_len=video_len, TILE=config.tile, **compiler_options(config)
    )
    return order


def make_cuts(order: Tensor, sources: Tensor, scores: Tensor, table: Tensor, levels: list[Spans]) -> Tensor:
    """The order after a round. `sources` [batch, heads, 64·B] must be ascending, and is left so."""
    batch, heads, video_len = order.shape
    keys, items, moved = torch.empty_like(sources), torch.empty_like(sources), torch.empty_like(order)
    for cuts in levels:
        config = cut_config(cuts.max_blocks * BLOCK_TOKENS, order.device)
        cut_kernel[(cuts.rows * batch * heads,)](
            sources,
            scores,
            table,
            keys,
            items,
            batch_heads=batch * heads,
            blocks=video_len // BLOCK_TOKENS,
            first_row=cuts.first_row,
            cuts=scores.shape[2],
            TILE=config.tile,
            **compiler_options(config),
        )
    _over_tiles(move_kernel, order, sources, moved)
    return moved


def invert(order: Tensor, inverse: Tensor) -> None:
    _over_tiles(invert_kernel, order, inverse)


def _over_tiles(kernel: triton.JITFunction, order: Tensor, *tensors: Tensor) -> None:
    batch, heads, video_len = order.shape
    config = configured(PermuteConfig(), order.device, tokens=next_power_of_2(video_len))
    kernel[(batch * heads * ceil_div(video_len, config.tile),)](
        order,
        *tensors,
        batch_heads=batch * heads,
        video_len=video_len,
        TILE=config.tile,
        **compiler_options(config),
    )
