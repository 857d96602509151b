"""How much each key block matters to each query block. A route takes those above its head's threshold.

With logits of mean μ and variance σ², a block has a mass of about exp(μ + σ²/2). Its summary misses the
differences between its keys, which costs about σ² times its share of a query's mass. A priority is the
logarithm of the largest such cost among a sample of the query block. A mean query would hide the few
queries that attend elsewhere, and those hold most of the error.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.softmax import LN_2, softmax_finish, softmax_step
from kcli.kernels.runtime.integers import ceil_div
from kcli.kernels.runtime.launch import compiler_options
from kcli.kernels.video.budget.config import PriorityConfig
from kcli.kernels.video.layout import (
    BLOCK,
    BLOCK_TOKENS,
    Strides,
    head_sizes,
    load_rows,
    padded_blocks,
    strides_of,
    table_width,
)
from kcli.kernels.video.problem import configured_for
from kcli.kernels.video.sparse.pack import Spread

_SAMPLES = tl.constexpr(16)  # of a block's queries
_GROUP = tl.constexpr(8)  # query blocks in a CTA. A thread holds every eighth column of an MMA's result.


@triton.jit
def block_of(row: tl.tensor, row_count: tl.tensor, blocks: tl.tensor) -> tl.tensor:
    """The query block that a row of priorities is for. Fewer rows than blocks are spread evenly."""
    return row.to(tl.int64) * blocks // row_count


@triton.jit
def _key_blocks(spread: Spread, first: tl.tensor, TILE: tl.constexpr, BLOCK_D: tl.constexpr) -> tl.tuple:
    """Their mean keys, and their logits' variances."""
    offsets = tl.arange(0, TILE)
    means_ptr = spread.means + first * BLOCK_D + (offsets[:, None] * BLOCK_D + tl.arange(0, BLOCK_D)[None, :])
    return tl.load(means_ptr), tl.load(spread.variances + first + offsets)


@triton.jit(do_not_specialize=["heads", "video_len", "row_count"])
def priority_kernel(
    q_ptr: tl.tensor,
    perm_ptr: tl.tensor,
    spread: Spread,
    priorities_ptr: tl.tensor,
    strides: Strides,
    heads: tl.tensor,
    video_len: tl.tensor,
    row_count: tl.tensor,
    scale_log2: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One pass finds each query's total mass, and a second the largest shares. fp16 does for a ranking."""
    blocks = video_len // BLOCK
    groups, width = tl.cdiv(row_count, _GROUP), table_width(blocks)
    head, first_row = (tl.program_id(0) // groups).to(tl.int64), tl.program_id(0) % groups * _GROUP
    index = tl.arange(0, _SAMPLES * _GROUP)
    positions = block_of(first_row + index % _GROUP, row_count, blocks) * BLOCK + index // _GROUP * (
        BLOCK // _SAMPLES
    )
    ids = tl.load(perm_ptr + head * video_len + positions, positions < video_len, 0)
    q = load_rows(
        q_ptr, strides, heads, head, ids, (ids >= 0) & (ids < video_len), tl.arange(0, BLOCK_D), HEAD_DIM
    )
    q = (q * scale_log2).to(tl.float16)

    row_max, row_sum = tl.full(index.shape, float("-inf"), tl.float32), tl.zeros(index.shape, tl.float32)
    for start in range(0, blocks, TILE):
        means, variances = _key_blocks(spread, head * width + start, TILE, BLOCK_D)
        masses = tl.dot(q, tl.trans(means)) + variances[None, :] * (LN_2 / 2)
        row_max, row_sum = softmax_step(masses, row_max, row_sum, True)[2:]
    totals, rows = softmax_finish(row_max, row_sum, True)[1], (first_row + tl.arange(0, _GROUP))[None, :]
    priorities_ptr += (head * row_count + rows) * width
    own_blocks = block_of(rows, row_count, blocks)
    for start in range(0, blocks, TILE):
        columns = start + tl.arange(0, TILE)
        means, variances = _key_blocks(spread, head * width + start, TILE, BLOCK_D)
        shares = tl.max((tl.dot(means, tl.trans(q)) - totals[None, :]).reshape(TILE, _SAMPLES, _GROUP), 1)
        costs = shares + (variances * (LN_2 / 2) + tl.log2(tl.maximum(variances, 1e-6)))[:, None]
        # A query often attends to its own key, which no mean shows.
        costs = tl.where(own_blocks == columns[:, None], float("inf"), costs)
        tl.store(priorities_ptr + columns[:, None], costs, rows < row_count)


def block_priorities(q: Tensor, perm: Tensor, spread: Spread, scale_log2: float, rows: int) -> Tensor:
    """fp16 [batch, heads, rows, padded B], for so many of a video's query blocks."""
    (batch, heads, _), blocks = perm.shape, perm.shape[2] // BLOCK_TOKENS
    priorities = q.new_empty((batch, heads, rows, padded_blocks(blocks)), dtype=torch.float16)
    config = configured_for(PriorityConfig(), q)
    priority_kernel[(batch * heads * ceil_div(rows, _GROUP.value),)](
        q,
        perm,
        spread,
        priorities,
        strides=strides_of(q, heads),
        heads=heads,
        video_len=perm.shape[2],
        row_count=rows,
        scale_log2=abs(scale_log2),  # the keys have taken its sign
        TILE=config.tile,
        **head_sizes(q),
        **compiler_options(config),
    )
    return priorities
