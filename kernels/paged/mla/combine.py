"""The split-KV combine of MLA, in a launch of its own.

A partial is up to 128 KB, so one CTA would take long to read many. This launch has the grid of the first, and
finds the same schedule. The CTA that computed split s of n merges the sth of n slices of the result, so each
reads as much as it wrote. It merges the splits in order, so the bits never vary.
"""

import triton
import triton.language as tl

from kcli.kernels.common.dependent_launch import pdl_launch_dependents, pdl_wait
from kcli.kernels.common.softmax import SoftmaxState, empty_state, finite_max, merge_partials
from kcli.kernels.paged.decode.epilogue import NO_ROW
from kcli.kernels.paged.mla.call import UNSPECIALISED, Call, Pointers, Strides
from kcli.kernels.paged.mla.epilogue import store_state
from kcli.kernels.paged.mla.spans import Span, count_tiles, cursor_at, span_at, tile_range_of
from kcli.kernels.paged.workspace import partial_at

_VECTOR = tl.constexpr(4)  # floats in a thread's load


@triton.jit
def _merge_groups(state: SoftmaxState, GROUPS: tl.constexpr) -> SoftmaxState:
    VECTORS: tl.constexpr = state.row_max.shape[0] // GROUPS
    group_max = state.row_max.reshape(GROUPS, VECTORS)
    row_max = tl.max(group_max, 0)
    rescale = tl.exp2(group_max - finite_max(row_max)[None, :])
    acc = tl.sum(state.acc.reshape(GROUPS, VECTORS, _VECTOR) * rescale[:, :, None], 0)
    return SoftmaxState(acc, row_max, tl.sum(state.row_sum.reshape(GROUPS, VECTORS) * rescale, 0))


@triton.jit
def _merge_slice(
    span: Span,
    call: Call,
    SPLITS: tl.constexpr,
    GROUPS: tl.constexpr,
    LOADS: tl.constexpr,
    SIZES: tl.constexpr,
) -> None:
    """LOADS vectors are in flight at once. A thread takes each of its own from SPLITS partials.

    Where a slice is too short to occupy all threads, GROUPS of them take different partials.
    """
    IN_A_ROW: tl.constexpr = SIZES.block_dv // _VECTOR
    ALL: tl.constexpr = SIZES.partial_rows * IN_A_ROW
    VECTORS: tl.constexpr = min(LOADS // (SPLITS * GROUPS), ALL // 2)
    splits = span.last_cta - span.first_cta + 1
    first = (tl.program_id(1) - span.first_cta) * tl.cdiv(ALL, splits)
    end = tl.minimum(first + tl.cdiv(ALL, splits), ALL)
    lanes, channels = tl.arange(0, GROUPS * VECTORS), tl.arange(0, _VECTOR)[None, :]
    for step in tl.range(0, end - first, VECTORS, num_stages=1):
        vectors = first + step + lanes % VECTORS
        state = empty_state(GROUPS * VECTORS, _VECTOR)
        for first_split in tl.range(0, splits, SPLITS * GROUPS, num_stages=1):
            outputs: tl.tuple = ()
            lses: tl.tuple = ()
            for index in tl.static_range(SPLITS):
                split = first_split + index * GROUPS + (lanes // VECTORS if GROUPS > 1 else 0)
                output_ptr, lse_ptr = partial_at(call.pointers.workspace, span.first_cta, split, SIZES)
                exists = vectors < tl.where(split < splits, end, 0)
                outputs += (
                    tl.load((output_ptr + vectors * _VECTOR)[:, None] + channels, exists[:, None], 0.0),
                )
                lses += (tl.load(lse_ptr + vectors // IN_A_ROW, exists, float("-inf")),)
            state = merge_partials(state, outputs, lses)
        merged = _merge_groups(state, GROUPS) if GROUPS > 1 else state
        stored = first + step + tl.arange(0, VECTORS)
        rows = tl.where(stored < end, stored // IN_A_ROW, NO_ROW)
        store_state(merged, rows, (stored % IN_A_ROW * _VECTOR)[:, None] + channels, span, False, call, SIZES)


@triton.jit(do_not_specialize=UNSPECIALISED)
def mla_combine_kernel(
    pointers: Pointers,
    strides: Strides,
    scale: tl.tensor,
    kv_factor: tl.tensor,
    tokens: tl.tensor,
    batch: tl.tensor,
    pages: tl.tensor,
    capacity: tl.tensor,
    stride_table_batch: tl.tensor,
    LOADS: tl.constexpr,
    SIZES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    call = Call(pointers, strides, scale, kv_factor, tokens, batch, pages, capacity, stride_table_batch, None)
    # The lengths can be read at once: the first launch starts this one only after its own wait.
    tile_counts = count_tiles(call, tl.arange(0, SIZES.block_batch), SIZES)
    tile_range = tile_range_of(tile_counts)
    if tile_range.begin == tile_range.end:  # CTA 0 always stays, and waits
        return
    # Only the CTA's first and last sequences can be split.
    span = span_at(cursor_at(tile_range.begin, tile_counts), tile_range, call, SIZES)
    last = span_at(cursor_at(tile_range.end - 1, tile_counts), tile_range, call, SIZES)
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    for _ in tl.range(tl.where(last.sequence > span.sequence, 2, 1), num_stages=1):
        splits = span.last_cta - span.first_cta + 1
        if splits > 40:
            _merge_slice(span, call, 8, 16, LOADS, SIZES)
        elif splits > 4:
            _merge_slice(span, call, 8, 1, LOADS, SIZES)
        elif splits > 1:
            _merge_slice(span, call, 2, 1, LOADS, SIZES)
        span = last
