"""The error of a sample of queries at several thresholds, for about the price of their exact attention.

A threshold takes or leaves whole blocks. So a block's P·V is computed once, and added to the accumulator of
each threshold that takes it. The last threshold takes all, and gives the exact result. To fit so many
accumulators, each tile of 64 queries keeps only 16 of V's channels, and the tiles take turns.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.numerics import dot
from kcli.kernels.common.softmax import SoftmaxState, empty_state, softmax_step
from kcli.kernels.runtime.device import sm_count
from kcli.kernels.runtime.launch import compiler_options
from kcli.kernels.video.budget.config import ProbeSummariesConfig, probe_config
from kcli.kernels.video.budget.errors import CHANNELS, Partials, squared_errors, store_partial
from kcli.kernels.video.budget.priority import block_of
from kcli.kernels.video.layout import (
    BLOCK,
    BLOCK_TOKENS,
    Strides,
    Video,
    head_sizes,
    load_rows,
    sequence_of,
    strides_of,
    table_width,
)
from kcli.kernels.video.problem import configured_for
from kcli.kernels.video.sparse.block_mask import is_routed
from kcli.kernels.video.sparse.config import sparse_config
from kcli.kernels.video.sparse.kernel import attend_tile
from kcli.kernels.video.sparse.launch import describe
from kcli.kernels.video.sparse.pack import Packed, packed_rows

_LEAST_SPLIT_BLOCKS = 8
_UNSPECIALISED = ["heads", "video_start", "video_len", "row_count", "tokens", "tiles", "splits"]


class _Pointers(NamedTuple):
    q: Tensor  # the video's
    perm: Tensor
    priorities: Tensor
    thresholds: Tensor


@triton.jit
def _sample(
    pointers: _Pointers,
    strides: Strides,
    heads: tl.tensor,
    unit: tl.tensor,
    tiles: tl.tensor,
    video_len: tl.tensor,
    row_count: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tuple:
    """A tile's queries, and their rows of priorities. Each is drawn from its own stretch of the order."""
    head, blocks = (unit // tiles).to(tl.int64), video_len // BLOCK
    index = (tl.arange(0, BLOCK) * tiles + unit % tiles).to(tl.int64)
    jitter = index * 40503 & 0xFFFF  # multiples of the golden ratio
    positions = ((index << 16) + jitter) * row_count // tiles >> 16
    rows = positions // BLOCK
    ids = tl.load(
        pointers.perm + head * video_len + block_of(rows, row_count, blocks) * BLOCK + positions % BLOCK
    )
    q = load_rows(
        pointers.q, strides, heads, head, ids, (ids >= 0) & (ids < video_len), tl.arange(0, BLOCK_D), HEAD_DIM
    )
    return q, pointers.priorities + (head * row_count + rows) * table_width(blocks)


@triton.jit(do_not_specialize=_UNSPECIALISED)
def probe_kernel(
    pointers: _Pointers,
    partials: Partials,
    keys: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    q_strides: Strides,
    heads: tl.tensor,
    video_len: tl.tensor,
    row_count: tl.tensor,
    tokens: tl.tensor,
    tiles: tl.tensor,
    splits: tl.tensor,
    scale_log2: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LEVELS: tl.constexpr,
) -> None:
    """A CTA owns one tile of queries and one split of the blocks. Adjacent CTAs share their keys."""
    tile, split, head = (
        tl.program_id(0) % tiles,
        tl.program_id(0) // tiles % splits,
        tl.program_id(0) // tiles // splits,
    )
    q, priorities_ptr = _sample(
        pointers, q_strides, heads, head * tiles + tile, tiles, video_len, row_count, HEAD_DIM, BLOCK_D
    )
    first_row, channel = (
        head * packed_rows(tokens, video_len)[1],
        tile % tl.cdiv(HEAD_DIM, CHANNELS) * CHANNELS,
    )
    first, end = video_len // BLOCK * split // splits, video_len // BLOCK * (split + 1) // splits
    thresholds: tl.tuple = ()
    for level in tl.static_range(LEVELS):
        thresholds += (tl.load(pointers.thresholds + head * LEVELS + level),)

    nothing, row_max, zeros = empty_state(BLOCK, CHANNELS)
    accs, sums = (nothing,) * (LEVELS + 1), (zeros,) * (LEVELS + 1)
    next_priority = tl.load(priorities_ptr + first)
    for start in range(first * BLOCK, end * BLOCK, BLOCK_N):
        priority = next_priority.to(tl.float32)
        next_priority = tl.load(priorities_ptr + tl.minimum((start + BLOCK_N) // BLOCK, end - 1))
        scores = dot(q, tl.trans(keys.load([first_row + start, 0])), tl.zeros([BLOCK, BLOCK_N], tl.float32))
        weights, rescale, row_max, mass = softmax_step(scores, row_max, zeros, True, scale_log2)
        product = dot(weights.to(q.dtype), values.load([first_row + start, channel]), nothing)
        priority += 0 * mass  # so it takes the MMA's layout once, and not at each threshold
        new_accs: tl.tuple = ()
        new_sums: tl.tuple = ()
        for level in tl.static_range(LEVELS):
            taken = is_routed(priority, thresholds[level]).to(tl.float32)
            new_accs += (accs[level] * rescale[:, None] + product * taken[:, None],)
            new_sums += (sums[level] * rescale + mass * taken,)
        accs = new_accs + (accs[LEVELS] * rescale[:, None] + product,)
        sums = new_sums + (sums[LEVELS] * rescale + mass,)

    for level in tl.static_range(LEVELS + 1):
        index = ((head * tiles + tile) * (splits + 1) + split) * (LEVELS + 1) + level
        store_partial(partials, index, SoftmaxState(accs[level], row_max, sums[level]))


@triton.jit(do_not_specialize=_UNSPECIALISED)
def probe_summaries_kernel(
    pointers: _Pointers,
    partials: Partials,
    gains_ptr: tl.tensor,
    key_lens_ptr: tl.tensor,  # or None
    keys: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    q_strides: Strides,
    heads: tl.tensor,
    video_start: tl.tensor,
    video_len: tl.tensor,
    row_count: tl.tensor,
    tokens: tl.tensor,
    tiles: tl.tensor,
    splits: tl.tensor,
    scale_log2: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LEVELS: tl.constexpr,
) -> None:
    """The last split, of the context and the summaries. A CTA owns one tile of queries and one threshold."""
    level, unit = tl.program_id(0) % (LEVELS + 1), tl.program_id(0) // (LEVELS + 1)
    head, blocks = unit // tiles, video_len // BLOCK
    q, priorities_ptr = _sample(
        pointers, q_strides, heads, unit, tiles, video_len, row_count, HEAD_DIM, BLOCK_D
    )
    first_summary, rows = packed_rows(tokens, video_len)
    channel, offsets = unit % tiles % tl.cdiv(HEAD_DIM, CHANNELS) * CHANNELS, tl.arange(0, BLOCK_N)
    key_len = sequence_of(key_lens_ptr, head // heads, video_start, video_len, tokens).key_len

    state = empty_state(BLOCK, CHANNELS)
    for start in range(blocks * BLOCK, key_len, BLOCK_N):
        k, v = keys.load([head * rows + start, 0]), values.load([head * rows + start, channel])
        bias = tl.where(start + offsets < key_len, 0.0, float("-inf"))
        state = attend_tile(q, k, v, scale_log2, bias[None, :], state)
    threshold = tl.load(pointers.thresholds + head * LEVELS + level, level < LEVELS)
    for start in range(0, tl.where(level < LEVELS, blocks, 0), BLOCK_N):
        columns, row = start + offsets, head * rows + first_summary + start
        gains = tl.load(gains_ptr + head.to(tl.int64) * blocks + columns, columns < blocks, float("-inf"))
        is_exact = is_routed(tl.load(priorities_ptr[:, None] + columns[None, :]), threshold)
        k, v = keys.load([row, 0]), values.load([row, channel])
        state = attend_tile(q, k, v, scale_log2, tl.where(is_exact, float("-inf"), gains[None, :]), state)
    store_partial(partials, (unit * (splits + 1) + splits) * (LEVELS + 1) + level, state)


def probed_channels(queries: int) -> int:
    return queries // BLOCK_TOKENS * int(CHANNELS)


def probe(
    q: Tensor,
    perm: Tensor,
    packed: Packed,
    priorities: Tensor,
    thresholds: Tensor,
    video: Video,
    scale_log2: float,
    queries: int,
) -> Tensor:
    """Returns their `squared_errors`."""
    (batch, heads, levels), tiles = thresholds.shape, queries // BLOCK_TOKENS
    config, units = configured_for(probe_config(q.itemsize), q), batch * heads * tiles
    splits = max(
        1, min(config.ctas_per_sm * sm_count(q.device) // units, video.blocks // _LEAST_SPLIT_BLOCKS)
    )
    block_n = sparse_config(q.itemsize).block_n
    lses = thresholds.new_empty((batch, heads, tiles, splits + 1, levels + 1, BLOCK_TOKENS))
    partials = Partials(lses.new_empty((*lses.shape, CHANNELS.value)), lses)
    pointers = _Pointers(video.of(q), perm, priorities, thresholds)
    arguments = head_sizes(q) | {
        "keys": describe(packed.k, block_n),
        "values": describe(packed.v, block_n, CHANNELS.value),
        "q_strides": strides_of(q, heads),
        "heads": heads,
        "row_count": priorities.shape[2],
        "tokens": q.shape[1],
        "tiles": tiles,
        "splits": splits,
        "scale_log2": abs(scale_log2),
        "BLOCK_N": block_n,
        "LEVELS": levels,
    }
    probe_kernel[(units * splits,)](
        pointers, partials, video_len=video.length, **arguments, **compiler_options(config)
    )
    probe_summaries_kernel[(units * (levels + 1),)](
        pointers,
        partials,
        packed.gains,
        **video.arguments(),
        **arguments,
        **compiler_options(configured_for(ProbeSummariesConfig(), q)),
    )
    return squared_errors(partials, q)
