"""How much each key block matters to each query block. A route takes those above its head's threshold.

A summary misses the differences between its block's keys. With logits of mean μ and variance σ², their
effect is about exp(μ + σ²/2) · σ. A priority is the logarithm of that, as a share of the query block's total.
So a block whose attention is spread out gets a longer route than one whose attention is sharp.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.softmax import LN_2, softmax_finish, softmax_step
from kcli.kernels.runtime.config import configured
from kcli.kernels.runtime.integers import ceil_div, next_power_of_2
from kcli.kernels.runtime.launch import compiler_options
from kcli.kernels.video.budget.config import PriorityConfig
from kcli.kernels.video.layout import BLOCK, BLOCK_TOKENS, new_table, table_width
from kcli.kernels.video.sparse.pack import Spread


@triton.jit
def _effects(
    q_means: tl.tensor, spread: Spread, first: tl.tensor, columns: tl.tensor, blocks: tl.tensor
) -> tl.tensor:
    """Their logarithms, in base 2. fp16 is enough for a ranking."""
    dims, exists = tl.arange(0, q_means.shape[1]), columns < blocks
    k_means = tl.load(
        spread.means + (first + columns)[:, None] * q_means.shape[1] + dims[None, :], exists[:, None], 0.0
    )
    variances = tl.maximum(tl.load(spread.variances + first + columns, exists, 0.0), 1e-6)
    gains = tl.where(exists, (variances * LN_2 + tl.log2(variances)) / 2, float("-inf"))
    return tl.dot(q_means, tl.trans(k_means)) + gains[None, :]


@triton.jit(do_not_specialize=["blocks"])
def priority_kernel(
    q_means_ptr: tl.tensor,
    spread: Spread,
    priorities_ptr: tl.tensor,
    blocks: tl.tensor,
    scale_log2: tl.tensor,
    BLOCK_D: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A CTA owns 64 query blocks. One pass finds their totals, and a second stores the shares."""
    tiles = tl.cdiv(blocks, BLOCK)
    first = (tl.program_id(0) // tiles).to(tl.int64) * blocks
    rows = (tl.program_id(0) % tiles * BLOCK + tl.arange(0, BLOCK))[:, None]
    q_means = tl.load(
        q_means_ptr + (first + rows) * BLOCK_D + tl.arange(0, BLOCK_D)[None, :], rows < blocks, 0.0
    )
    q_means = (q_means * scale_log2).to(tl.float16)
    row_max, row_sum = tl.full([BLOCK], float("-inf"), tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, blocks, TILE):
        effects = _effects(q_means, spread, first, start + tl.arange(0, TILE), blocks)
        row_max, row_sum = softmax_step(effects, row_max, row_sum, True)[2:]
    totals = softmax_finish(row_max, row_sum, True)[1]
    for start in range(0, blocks, TILE):
        columns = start + tl.arange(0, TILE)
        shares = _effects(q_means, spread, first, columns, blocks) - totals[:, None]
        # A query often attends to its own key, which no mean shows.
        priorities = tl.where(rows == columns[None, :], 0.0, shares)
        tl.store(
            priorities_ptr + (first + rows) * table_width(blocks) + columns[None, :],
            priorities,
            rows < blocks,
        )


def block_priorities(q_means: Tensor, spread: Spread, scale_log2: float) -> Tensor:
    """fp16 [batch, heads, B, padded B], at most 0."""
    batch, heads, blocks, block_d = q_means.shape
    tiles = ceil_div(blocks, BLOCK_TOKENS)
    priorities = new_table(q_means, torch.float16)
    config = configured(PriorityConfig(), q_means.device, blocks=next_power_of_2(blocks), head_dim=block_d)
    priority_kernel[(batch * heads * tiles,)](
        q_means,
        spread,
        priorities,
        blocks=blocks,
        scale_log2=abs(scale_log2),  # the keys have taken its sign
        BLOCK_D=block_d,
        TILE=config.tile,
        **compiler_options(config),
    )
    return priorities
