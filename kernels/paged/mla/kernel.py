"""MLA decoding in plain Triton, for any GPU, dtype and strides.

All heads share one cache, and a key's first channels are its value. So a CTA loads each tile once, and uses
it in both products for a block of packed (token, head) rows. Grid axis 0 picks that block. Along axis 1, each
CTA takes an equal range of the batch's tiles (spans.py). Axis 2 divides a very large batch.
"""

import triton
import triton.language as tl

from kcli.kernels.common.dependent_launch import pdl_launch_dependents, pdl_wait
from kcli.kernels.common.fp8 import fp16_unit
from kcli.kernels.common.numerics import dot, zero_unless_finite
from kcli.kernels.common.softmax import LOG2_E, SoftmaxState, softmax_step
from kcli.kernels.paged.decode.epilogue import queries_at
from kcli.kernels.paged.gather import gather_tile, locate_tile, upcast
from kcli.kernels.paged.mla.call import UNSPECIALISED, Call, Pointers, Strides, load_q, with_kv_scale
from kcli.kernels.paged.mla.epilogue import store_state
from kcli.kernels.paged.mla.spans import Span, count_tiles, cursor_at, span_at, table_of, tile_range_of


@triton.jit
def _attend_tile(
    state: SoftmaxState,
    q: tl.tensor,
    q_rotary: tl.tensor,
    scale: tl.tensor,
    tile: tl.tensor,
    span: Span,
    call: Call,
    CAUSAL: tl.constexpr,
    SIZES: tl.constexpr,
) -> SoftmaxState:
    """`state.row_sum` is [rows, keys] here, since its reduction crosses warps."""
    STRIDES: tl.constexpr = SIZES.cache_strides
    dims = tl.arange(0, SIZES.block_dv).to(tl.int64)[None, :]
    rotary_dims = tl.arange(0, SIZES.block_rotary).to(tl.int64)[None, :]
    slots = locate_tile(
        table_of(span, call), tile, None, span.end_key, SIZES.block_n, SIZES.page_size, SIZES.page_run
    )
    latent_ptrs = call.pointers.cache + dims * STRIDES.dim
    rotary_ptrs = call.pointers.cache + (SIZES.v_head_dim + rotary_dims) * STRIDES.dim
    if q.dtype == tl.float32:  # anew for each tile: if kept, it would not fit sm_86's shared memory
        sequence = span.sequence + tl.minimum(tile, 0)
        q_rotary = load_q(call, sequence, tl.arange(0, SIZES.block_m), rotary_dims, True, SIZES)
    rotary = gather_tile(rotary_ptrs, STRIDES, slots, rotary_dims < SIZES.rotary_dim, call.strides.page)
    products = dot(q_rotary, tl.trans(upcast(rotary, q.dtype, SIZES.fp8, SIZES.has_fp8_cast)), None)
    latent = gather_tile(latent_ptrs, STRIDES, slots, dims < SIZES.v_head_dim, call.strides.page)
    latent = upcast(latent, q.dtype, SIZES.fp8, SIZES.has_fp8_cast)
    scores = dot(q, tl.trans(latent), products) * scale
    visible = slots.is_valid[None, :]
    if CAUSAL:
        position = span.first_position + queries_at(tl.arange(0, SIZES.block_m), call.tokens, SIZES).token
        visible &= tile * SIZES.block_n + tl.arange(0, SIZES.block_n)[None, :] <= position[:, None]
        # 0 · NaN is NaN, so such a value must go. A row that sees it gets NaN through its score instead.
        latent, scores = zero_unless_finite(latent), scores + 0 * scores
    scores = tl.where(visible, scores, float("-inf"))
    weights, rescale, row_max, _ = softmax_step(scores, state.row_max, 0.0, BASE_2=True)
    acc = dot(weights.to(q.dtype), latent, state.acc * rescale[:, None])
    return SoftmaxState(acc, row_max, state.row_sum * rescale[:, None] + weights)


@triton.jit
def _attend(span: Span, call: Call, SIZES: tl.constexpr) -> None:
    rows, dims = tl.arange(0, SIZES.block_m), tl.arange(0, SIZES.block_dv).to(tl.int64)[None, :]
    q = load_q(call, span.sequence, rows, dims, False, SIZES)
    q_rotary = load_q(call, span.sequence, rows, tl.arange(0, SIZES.block_rotary)[None, :], True, SIZES)
    scale = with_kv_scale(call.scale * LOG2_E, call)
    if SIZES.fp8 is not None and q.dtype == tl.bfloat16:
        unit = tl.maximum(fp16_unit(q), fp16_unit(q_rotary))
        q, q_rotary, scale = (q / unit).to(tl.float16), (q_rotary / unit).to(tl.float16), scale * unit

    state = SoftmaxState(
        tl.zeros([SIZES.block_m, SIZES.block_dv], tl.float32),
        tl.full([SIZES.block_m], float("-inf"), tl.float32),
        tl.zeros([SIZES.block_m, SIZES.block_n], tl.float32),
    )
    end_common = span.end_tile  # of the tiles in which all new tokens see the same keys
    if SIZES.several_tokens:
        end_common = tl.minimum(
            tl.maximum((span.first_position + 1) // SIZES.block_n, span.first_tile), end_common
        )
    for step in range(end_common - span.first_tile):
        state = _attend_tile(state, q, q_rotary, scale, span.first_tile + step, span, call, False, SIZES)
    if SIZES.several_tokens:
        for step in tl.range(span.end_tile - end_common, num_stages=1):
            state = _attend_tile(state, q, q_rotary, scale, end_common + step, span, call, True, SIZES)

    state = SoftmaxState(state.acc, state.row_max, tl.sum(state.row_sum, 1))
    store_state(state, rows, dims, span, span.is_split, call, SIZES)


@triton.jit(do_not_specialize=UNSPECIALISED)
def mla_kernel(
    pointers: Pointers,
    strides: Strides,
    scale: tl.tensor,
    kv_factor: tl.tensor,
    tokens: tl.tensor,
    batch: tl.tensor,
    pages: tl.tensor,
    capacity: tl.tensor,
    stride_table_batch: tl.tensor,
    SIZES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    call = Call(pointers, strides, scale, kv_factor, tokens, batch, pages, capacity, stride_table_batch, None)
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    tile_counts = count_tiles(call, tl.arange(0, SIZES.block_batch), SIZES)
    tile_range = tile_range_of(tile_counts)
    cursor = cursor_at(tile_range.begin, tile_counts)
    while cursor.start < tile_range.end:
        span = span_at(cursor, tile_range, call, SIZES)
        _attend(span, call, SIZES)
        cursor = span.following
