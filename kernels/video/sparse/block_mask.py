"""What each query block attends to: a list of KV blocks, and a bias for each summary.

Query blocks 2i and 2i + 1 form a pair. They are alike, and so are their routes. Each lists the blocks that
they share first, so that a kernel can load those once for both.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.top_k import compact_offsets
from kcli.kernels.runtime.config import configured
from kcli.kernels.runtime.integers import ceil_div, next_power_of_2
from kcli.kernels.runtime.launch import compiler_options
from kcli.kernels.video.layout import padded_blocks, table_width
from kcli.kernels.video.sparse.config import BlockMaskConfig


class BlockMask(NamedTuple):
    kv_indices: Tensor
    """int32 [batch, heads, B, length]: shared blocks from the front, and the others from the back."""
    kv_counts: Tensor
    """int32 [batch, heads, B, 2]: the number of shared blocks, and of all."""
    bias: Tensor
    """fp32 [batch, heads, B, padded B]: added to a summary's logit, in base 2; −inf for a routed block."""


@triton.jit
def listed_block(
    list_ptr: tl.tensor, index: tl.tensor, shared: tl.tensor, length: tl.tensor, exists: tl.tensor
) -> tl.tensor:
    """The nth block on a route, counting the shared ones first."""
    return tl.load(list_ptr + tl.where(index < shared, index, length - 1 - (index - shared)), exists, 0)


@triton.jit
def is_routed(priority: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    return ~(priority < threshold)  # so a threshold of −inf takes NaN too


@triton.jit(do_not_specialize=["blocks", "length"])
def block_mask_kernel(
    route_ptr: tl.tensor,  # the priorities, if there are thresholds
    thresholds_ptr: tl.tensor,  # or None
    gains_ptr: tl.tensor,
    mask: BlockMask,
    blocks: tl.tensor,
    length: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Sets the routed blocks' bias to −inf, and then lists those blocks, so that a repeat counts once."""
    pairs, width = tl.cdiv(blocks, 2), table_width(blocks)
    head, first_block = (tl.program_id(0) // pairs).to(tl.int64), tl.program_id(0) % pairs * 2
    rows = head * blocks + first_block, head * blocks + tl.minimum(first_block + 1, blocks - 1)
    for first in range(0, width, TILE):
        columns = first + tl.arange(0, TILE)
        gains = tl.load(gains_ptr + head * blocks + columns, columns < blocks, float("-inf"))
        for part in tl.static_range(2):
            bias, offsets = gains, rows[part] * width + columns
            if thresholds_ptr is not None:
                priorities = tl.load(route_ptr + offsets, columns < width)
                bias = tl.where(is_routed(priorities, tl.load(thresholds_ptr + head)), float("-inf"), bias)
            tl.store(mask.bias + offsets, bias, columns < width)
    tl.debug_barrier()
    if thresholds_ptr is None:
        for first in range(0, length, TILE):
            positions = first + tl.arange(0, TILE)
            for part in tl.static_range(2):
                routed = tl.load(route_ptr + rows[part] * length + positions, positions < length, -1)
                tl.store(
                    mask.bias + rows[part] * width + routed, float("-inf"), (routed >= 0) & (routed < blocks)
                )
        tl.debug_barrier()

    shared = tl.zeros([], tl.int32)
    others = shared, shared
    for first in range(0, width, TILE):
        columns = first + tl.arange(0, TILE)
        marked: tl.tuple = ()
        for part in tl.static_range(2):
            bias = tl.load(mask.bias + rows[part] * width + columns, columns < width, 0.0)
            marked += ((bias == float("-inf")) & (columns < blocks),)
        is_shared = marked[0] & marked[1]
        front, shared = compact_offsets(is_shared, shared)
        counted: tl.tuple = ()
        for part in tl.static_range(2):
            back, count = compact_offsets(marked[part] & ~is_shared, others[part])
            slots = tl.where(is_shared, front, length - 1 - back)
            tl.store(mask.kv_indices + rows[part] * length + slots, columns, marked[part])
            counted += (count,)
        others = counted
    for part in tl.static_range(2):
        tl.store(mask.kv_counts + rows[part] * 2, shared)
        tl.store(mask.kv_counts + rows[part] * 2 + 1, shared + others[part])


def block_mask(gains: Tensor, route: Tensor, thresholds: Tensor | None = None) -> BlockMask:
    """`route` lists blocks. With `thresholds` [batch, heads], it holds every block's priority instead."""
    batch, heads, blocks = gains.shape
    length = route.shape[3] if thresholds is None else blocks
    mask = BlockMask(
        gains.new_empty((batch, heads, blocks, length), dtype=torch.int32),
        gains.new_empty((batch, heads, blocks, 2), dtype=torch.int32),
        gains.new_empty((batch, heads, blocks, padded_blocks(blocks))),
    )
    config = configured(BlockMaskConfig(), route.device, blocks=next_power_of_2(blocks))
    block_mask_kernel[(batch * heads * ceil_div(blocks, 2),)](
        route.contiguous(),
        thresholds,
        gains,
        mask,
        blocks=blocks,
        length=length,
        TILE=config.tile,
        **compiler_options(config),
    )
    return mask
