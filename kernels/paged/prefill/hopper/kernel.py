"""Paged attention on Hopper: one persistent CTA an SM, whose warps have different roles.

A scheduler warp sends work items to the others. Three warps load Q, K and V into rings in shared memory, and
two warpgroups consume them. Neither the loads nor the products pause between items.

V's descriptor fills a page outside the cache with NaN, which sends its item to the exact path (repair.py).
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from kcli.kernels.common.dependent_launch import pdl_launch_dependents
from kcli.kernels.common.hopper.layouts import swizzled
from kcli.kernels.common.hopper.ring import Ring, new_barriers
from kcli.kernels.paged.prefill.call import UNSPECIALISED, Call, Factors, Pointers, Strides
from kcli.kernels.paged.prefill.hopper.consumer import consume
from kcli.kernels.paged.prefill.hopper.mailbox import new_item_mailbox
from kcli.kernels.paged.prefill.hopper.producers import convert, load_cache, load_queries, schedule

_CONSUMERS = gl.constexpr(2)


@gluon.jit
def _new_tiles(
    DTYPE: gl.constexpr, TILES: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr
) -> gl.shared_memory_descriptor:
    """A buffer's sides are powers of two, so a tile of 192 columns takes three, as its pieces."""
    PIECE: gl.constexpr = COLUMNS & -COLUMNS
    return gl.allocate_shared_memory(DTYPE, [TILES * COLUMNS // PIECE, ROWS, PIECE], swizzled(PIECE))


@gluon.jit
def _new_cache_ring(
    DTYPE: gl.constexpr,
    STAGES: gl.constexpr,
    COLUMNS: gl.constexpr,
    done: gl.shared_memory_descriptor,
    SIZES: gl.constexpr,
) -> Ring:
    return Ring(_new_tiles(DTYPE, STAGES, SIZES.block_n, COLUMNS), new_barriers(STAGES, 1), done)


@gluon.jit
def _run(
    call: Call,
    k_cache: tma.tensor_descriptor,
    v_cache: tma.tensor_descriptor,
    SIZES: gl.constexpr,
    CONFIG: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    q_tiles = _new_tiles(
        call.pointers.q.dtype.element_ty, CONFIG.q_stages * _CONSUMERS, SIZES.part_rows, SIZES.qk_columns
    )
    q = Ring(q_tiles, new_barriers(CONFIG.q_stages, 1), new_barriers(CONFIG.q_stages, _CONSUMERS))
    # A step uses its own K and the previous step's V, and one arrival frees both.
    done = new_barriers(max(CONFIG.k_stages, CONFIG.v_stages), _CONSUMERS)
    k = _new_cache_ring(k_cache.dtype, CONFIG.k_stages, SIZES.qk_columns, done, SIZES)
    v = _new_cache_ring(v_cache.dtype, CONFIG.v_stages, SIZES.block_dv, done, SIZES)
    items = new_item_mailbox(CONFIG.k_stages + (0 if SIZES.fp8 is None else CONFIG.fp8_stages))
    wants_item = new_barriers(1, 1).index(0)
    loaded_k, loaded_v = k, v
    if SIZES.fp8 is not None:  # as pairs of channels
        loaded_k = _new_cache_ring(
            gl.float16, CONFIG.fp8_stages, SIZES.block_d // 2, new_barriers(CONFIG.fp8_stages, 1), SIZES
        )
        loaded_v = _new_cache_ring(
            gl.float16, CONFIG.fp8_stages, SIZES.block_dv // 2, new_barriers(CONFIG.fp8_stages, 1), SIZES
        )
    fence_async_shared()
    pdl_launch_dependents(PDL)  # so that the next kernel takes each SM as it falls idle
    # After the roles: the warps of each but the first, and their threads' registers.
    if SIZES.fp8 is None:
        gl.warp_specialize(
            [
                (consume, (call, items, q, k, v, gl.constexpr(0), SIZES)),
                (consume, (call, items, q, k, v, gl.constexpr(1), SIZES)),
                (schedule, (call, items, wants_item, SIZES, PDL)),
                (load_queries, (call, items, q, SIZES)),
                (load_cache, (call, items, k_cache, loaded_k, wants_item, gl.constexpr(0), SIZES)),
                (load_cache, (call, items, v_cache, loaded_v, None, gl.constexpr(1), SIZES)),
            ],
            [4, 1, 1, 1, 1],
            [232, 40, 40, 40, 40],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (call, items, q, k, v, gl.constexpr(0), SIZES)),
                (consume, (call, items, q, k, v, gl.constexpr(1), SIZES)),
                (convert, (items, loaded_k, loaded_v, k, v, SIZES)),
                (schedule, (call, items, wants_item, SIZES, PDL)),
                (load_queries, (call, items, q, SIZES)),
                (load_cache, (call, items, k_cache, loaded_k, wants_item, gl.constexpr(0), SIZES)),
                (load_cache, (call, items, v_cache, loaded_v, None, gl.constexpr(0), SIZES)),
            ],
            [4, 4, 1, 1, 1, 1],
            [224, 32, 32, 32, 32, 32],
        )


@gluon.jit(do_not_specialize=UNSPECIALISED)
def hopper_prefill_kernel(
    pointers: Pointers,
    tokens: gl.tensor,
    batch: gl.tensor,
    k_cache: tma.tensor_descriptor,
    v_cache: tma.tensor_descriptor,
    pages: gl.tensor,
    capacity: gl.tensor,
    window_left: gl.tensor,
    stride_table_batch: gl.tensor,
    stride_mask_batch: gl.tensor,  # None: this kernel takes no mask
    strides: Strides,
    factors: Factors,
    SIZES: gl.constexpr,
    CONFIG: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    # Not through a variable: under Triton 3.6, strides of 1 would then be no constants to the other warps.
    _run(
        Call(
            pointers,
            strides,
            factors,
            tokens,
            batch,
            pages,
            capacity,
            window_left,
            stride_table_batch,
            stride_mask_batch,
        ),
        k_cache,
        v_cache,
        SIZES,
        CONFIG,
        PDL,
    )
