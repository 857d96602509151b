"""The split-KV combine, inside the launch that computes the splits.

Each CTA that shares a sequence stores its partial, and increments a counter. The last to arrive merges all
partials in split order, so the bits do not depend on which CTA that is. Many splits would take one CTA too
long, so they are merged in a two-level tree, whose first level has a fan-in of 16.
"""

import triton
import triton.language as tl

from kcli.kernels.common.softmax import SoftmaxState, softmax_finish, softmax_step
from kcli.kernels.paged.workspace import arrive, close_counter, partial_at

_FAN_IN = tl.constexpr(16)


@triton.jit
def store_partial(
    workspace_ptr: tl.tensor,
    first_cta: tl.tensor,
    split: tl.tensor,
    state: SoftmaxState,
    rows: tl.tensor,
    dims: tl.tensor,
    SIZES: tl.constexpr,
) -> None:
    """`first_cta` has the sequence's split 0. `rows` and `dims` say what the state's elements are."""
    normaliser, lse = softmax_finish(state.row_max, state.row_sum, BASE_2=True)
    output_ptr, lse_ptr = partial_at(workspace_ptr, first_cta, split, SIZES)
    kept = rows < SIZES.partial_rows
    tl.store(
        output_ptr + rows[:, None] * SIZES.block_dv + dims, state.acc * normaliser[:, None], kept[:, None]
    )
    tl.store(lse_ptr + rows, lse, kept)


@triton.jit
def combine_if_last(
    workspace_ptr: tl.tensor,
    first_cta: tl.tensor,
    last_cta: tl.tensor,
    sequence: tl.tensor,
    output: tl.tuple,
    EPILOGUE: tl.constexpr,
    SIZES: tl.constexpr,
) -> tl.tensor:
    """After `store_partial`. The last CTA runs `EPILOGUE(state, rows, dims, sequence, output, SIZES)`.

    Returns whether this CTA's own counter is used. If no sequence uses it, the CTA must close it.
    """
    split = tl.program_id(1) - first_cta
    first_split, count, nodes = _tree_node(split, last_cta - first_cta + 1, SIZES)
    counter_in_use = split == first_split or (split == 1 and nodes > 1)
    counter, step = first_cta + first_split, 1
    is_last = arrive(workspace_ptr, counter) == count
    while is_last:
        close_counter(workspace_ptr, counter)
        state, rows, dims = _merge_partials(workspace_ptr, first_cta, first_split, count, step, SIZES)
        if nodes == 1:
            EPILOGUE(state, rows, dims, sequence, output, SIZES)
            is_last = False
        else:  # the node's result replaces its first split's, and the root counts on split 1's counter
            tl.debug_barrier()
            store_partial(workspace_ptr, first_cta, first_split, state, rows, dims, SIZES)
            counter, first_split, count, step, nodes = first_cta + 1, 0, nodes, _FAN_IN, 1
            is_last = arrive(workspace_ptr, counter) == count
    return counter_in_use


@triton.jit
def _tree_node(split: tl.tensor, splits: tl.tensor, SIZES: tl.constexpr) -> tl.tuple:
    """The first split and the size of this split's node, and the number of nodes. The last takes the rest."""
    MAX_WITHOUT_TREE: tl.constexpr = max(2 * _FAN_IN, 4 * SIZES.block_splits)
    nodes = tl.where(splits > MAX_WITHOUT_TREE, splits // _FAN_IN, 1)
    node = tl.minimum(split // _FAN_IN, nodes - 1)
    return node * _FAN_IN, tl.where(node < nodes - 1, _FAN_IN, splits - node * _FAN_IN), nodes


@triton.jit
def _merge_partials(
    workspace_ptr: tl.tensor,
    first_cta: tl.tensor,
    first_split: tl.tensor,
    count: tl.tensor,
    step: tl.tensor,
    SIZES: tl.constexpr,
) -> tl.tuple:
    """Merge `count` partials, `step` apart. Returns the state, and its rows [n] and channels [n, m]."""
    ROWS: tl.constexpr = SIZES.partial_rows
    DIM: tl.constexpr = SIZES.block_dv
    # A thread takes a few vectors of one row from every split, so the sum needs no shuffles.
    THREADS_PER_ROW: tl.constexpr = min(DIM, max(SIZES.threads // ROWS, 1))
    VECTOR: tl.constexpr = min(4, DIM // THREADS_PER_ROW)
    THREADS: tl.constexpr = ROWS * THREADS_PER_ROW
    VECTORS: tl.constexpr = DIM // THREADS_PER_ROW // VECTOR  # of one thread, in one split
    SPLITS: tl.constexpr = SIZES.block_splits

    # Splits and vectors are stacked on the threads' axis. Given axes of their own, Triton 3.7 and later would
    # spread them over the threads, and sum with shuffles.
    stacked = tl.arange(0, SPLITS * VECTORS * THREADS)[:, None]
    thread, output_split = stacked % THREADS, stacked // (VECTORS * THREADS)
    vector = stacked // THREADS % VECTORS * THREADS_PER_ROW + thread % THREADS_PER_ROW
    output_offsets = thread // THREADS_PER_ROW * DIM + vector * VECTOR + tl.arange(0, VECTOR)[None, :]
    stacked_lses = tl.arange(0, SPLITS * THREADS)
    lse_split, lse_offsets = stacked_lses // THREADS, stacked_lses % THREADS // THREADS_PER_ROW

    row_max = tl.full([THREADS], float("-inf"), tl.float32)
    row_sum = tl.zeros_like(row_max)
    acc = tl.zeros([VECTORS, THREADS, VECTOR], tl.float32)
    for first in tl.range(0, count, SPLITS, num_stages=1):
        split = first_split + first * step  # in a tuple, the interpreter would leave it a constexpr
        left = count - first
        output_ptr = partial_at(workspace_ptr, first_cta, split + output_split * step, SIZES)[0]
        lse_ptr = partial_at(workspace_ptr, first_cta, split + lse_split * step, SIZES)[1]
        outputs = tl.load(output_ptr + output_offsets, output_split < left, 0.0, cache_modifier=".cg")
        lses = tl.load(lse_ptr + lse_offsets, lse_split < left, float("-inf"), cache_modifier=".cg")
        lses = tl.trans(lses.reshape(SPLITS, THREADS))
        weights, rescale, row_max, row_sum = softmax_step(lses, row_max, row_sum, BASE_2=True)
        weighted = outputs.reshape(SPLITS, VECTORS, THREADS, VECTOR) * tl.trans(weights)[:, None, :, None]
        acc = acc * rescale[None, :, None] + tl.sum(weighted, 0)

    threads, channels = tl.arange(0, THREADS), tl.arange(0, VECTORS * VECTOR)[None, :]
    dims = (
        channels // VECTOR * THREADS_PER_ROW + threads[:, None] % THREADS_PER_ROW
    ) * VECTOR + channels % VECTOR
    dims = tl.max_contiguous(tl.multiple_of(dims.to(tl.int64), (1, VECTOR)), (1, VECTOR))
    acc = acc.permute(1, 0, 2).reshape(THREADS, VECTORS * VECTOR)
    return SoftmaxState(acc, row_max, row_sum), threads // THREADS_PER_ROW, dims
