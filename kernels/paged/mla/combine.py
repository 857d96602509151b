"""The split-KV combine of MLA, in a launch of its own.

A partial is up to 128 KB, so one CTA would take long to read many. This launch has the grid of the first, and
finds the same schedule. The CTA that computed split s of n merges the sth of n slices of the result, so each
reads as much as it wrote. It merges the splits in order, so the bits never vary.
"""

import triton
import triton.language as tl

from kcli.kernels.common.dependent_launch import pdl_launch_dependents, pdl_wait
from kcli.kernels.common.softmax import SoftmaxState, finite_max
from kcli.kernels.paged.decode.epilogue import NO_ROW
from kcli.kernels.paged.mla.call import UNSPECIALISED, Call, Pointers, Strides
from kcli.kernels.paged.mla.epilogue import store_state
from kcli.kernels.paged.mla.spans import Span, count_tiles, cursor_at, share_of, span_at
from kcli.kernels.paged.workspace import partial_at


@triton.jit
def _merge_slice(
    span: Span, call: Call, SPLITS: tl.constexpr, FLOATS: tl.constexpr, SIZES: tl.constexpr
) -> None:
    """Loads FLOATS at a time, from SPLITS partials. A slice is made of pieces, each some channels of one row."""
    WIDTH: tl.constexpr = min(64, SIZES.block_dv)
    PIECES: tl.constexpr = max(FLOATS // (SPLITS * WIDTH), 1)
    IN_A_ROW: tl.constexpr = SIZES.block_dv // WIDTH
    splits = span.last_cta - span.first_cta + 1
    slice_pieces = tl.cdiv(SIZES.partial_rows * IN_A_ROW, splits)
    first_piece = (tl.program_id(1) - span.first_cta) * slice_pieces
    end_piece = tl.minimum(first_piece + slice_pieces, SIZES.partial_rows * IN_A_ROW)
    for step in tl.range(0, end_piece - first_piece, PIECES, num_stages=1):
        pieces, channels = first_piece + step + tl.arange(0, PIECES), tl.arange(0, WIDTH)[None, :]
        row_max = tl.full([PIECES], float("-inf"), tl.float32)
        row_sum, acc = tl.zeros_like(row_max), tl.zeros([PIECES, WIDTH], tl.float32)
        for first_split in tl.range(0, splits, SPLITS, num_stages=1):
            split = first_split + tl.arange(0, SPLITS)[:, None]
            output_ptr, lse_ptr = partial_at(call.pointers.workspace, span.first_cta, split, SIZES)
            exists = (split < splits) & (pieces < end_piece)[None, :]
            outputs = tl.load((output_ptr + pieces * WIDTH)[:, :, None] + channels, exists[:, :, None], 0.0)
            lses = tl.load(lse_ptr + pieces // IN_A_ROW, exists, float("-inf"))
            new_max = tl.maximum(row_max, tl.max(lses, 0))
            weights, rescale = tl.exp2(lses - finite_max(new_max)), tl.exp2(row_max - finite_max(new_max))
            row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 0)
            acc = acc * rescale[:, None] + tl.sum(outputs * weights[:, :, None], 0)
        rows = tl.where(pieces < end_piece, pieces // IN_A_ROW, NO_ROW)
        dims = (pieces % IN_A_ROW * WIDTH)[:, None] + channels
        store_state(SoftmaxState(acc, row_max, row_sum), rows, dims, span, False, call, SIZES)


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
    FLOATS: tl.constexpr,
    SIZES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    call = Call(pointers, strides, scale, kv_factor, tokens, batch, pages, capacity, stride_table_batch)
    # The lengths can be read at once: the first launch starts this one only after its own wait.
    tile_counts = count_tiles(call, tl.arange(0, SIZES.block_batch), SIZES)
    share = share_of(tile_counts)
    first, last = cursor_at(share.begin, tile_counts), cursor_at(share.end - 1, tile_counts)
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    # Only the CTA's first and last sequences can be split.
    for _ in tl.range(tl.minimum(last.sequence - first.sequence + 1, 2), num_stages=1):
        span, first = span_at(first, share, call, SIZES), last
        splits = span.last_cta - span.first_cta + 1
        if splits > 24:
            _merge_slice(span, call, 64, FLOATS, SIZES)
        elif splits > 4:
            _merge_slice(span, call, 8, FLOATS, SIZES)
        elif splits > 1:
            _merge_slice(span, call, 2, FLOATS, SIZES)
