"""What each query block attends to: a list of KV blocks, and a bias for each summary."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.top_k import compact_offsets
from kcli.kernels.runtime.config import configured
from kcli.kernels.runtime.integers import ceil_div, next_power_of_2
from kcli.kernels.runtime.launch import compiler_options
from kcli.kernels.video.layout import BLOCK, BLOCK_TOKENS
from kcli.kernels.video.sparse.config import BlockMaskConfig


class BlockMask(NamedTuple):
    kv_indices: Tensor
    """int32 [batch, heads, B, n]: the distinct blocks on its route."""
    kv_counts: Tensor
    bias: Tensor
    """fp32 [batch, heads, B, padded B]: added to a summary's logit, in base 2; −inf for a routed block."""


@triton.jit(do_not_specialize=["blocks", "length"])
def block_mask_kernel(
    route_ptr: tl.tensor,
    entropies_ptr: tl.tensor,
    kv_indices_ptr: tl.tensor,
    kv_counts_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    blocks: tl.tensor,
    length: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """Sets the routed blocks' bias to −inf, and then lists those blocks, so that a repeat counts once."""
    row = tl.program_id(0).to(tl.int64)
    width = tl.cdiv(blocks, BLOCK) * BLOCK
    bias_ptr += row * width
    for first in range(0, width, TILE):
        columns = first + tl.arange(0, TILE)
        entropies = tl.load(entropies_ptr + row // blocks * blocks + columns, columns < blocks, float("-inf"))
        tl.store(bias_ptr + columns, entropies, columns < width)
    tl.debug_barrier()
    for first in range(0, length, TILE):
        positions = first + tl.arange(0, TILE)
        routed = tl.load(route_ptr + row * length + positions, positions < length, -1)
        tl.store(bias_ptr + routed, float("-inf"), (routed >= 0) & (routed < blocks))
    tl.debug_barrier()
    taken = tl.zeros([], tl.int32)
    for first in range(0, width, TILE):
        columns = first + tl.arange(0, TILE)
        marked = (tl.load(bias_ptr + columns, columns < width, 0.0) == float("-inf")) & (columns < blocks)
        before, taken = compact_offsets(marked, taken)
        tl.store(kv_indices_ptr + row * length + before, columns, marked)
    tl.store(kv_counts_ptr + row, taken)


def block_mask(route: Tensor, entropies: Tensor) -> BlockMask:
    batch, heads, blocks, length = route.shape
    mask = BlockMask(
        route.new_empty(route.shape, dtype=torch.int32),
        route.new_empty((batch, heads, blocks), dtype=torch.int32),
        entropies.new_empty((batch, heads, blocks, ceil_div(blocks, BLOCK_TOKENS) * BLOCK_TOKENS)),
    )
    config = configured(BlockMaskConfig(), route.device, blocks=next_power_of_2(blocks))
    block_mask_kernel[(batch * heads * blocks,)](
        route.contiguous(),
        entropies,
        *mask,
        blocks=blocks,
        length=length,
        TILE=config.tile,
        **compiler_options(config),
    )
    return mask
