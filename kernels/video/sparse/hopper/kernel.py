"""Sparse attention on Hopper: one persistent CTA an SM, whose warps have different roles.

Two warpgroups each own a block of 64 queries. Alone, a block would be bound by its loads from L2. But
neighbouring blocks share most of their routes, and those keys are loaded once for both. So is every key of a
dense head.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from kcli.kernels.common.hopper.layouts import swizzled
from kcli.kernels.common.hopper.mailbox import new_mailbox
from kcli.kernels.common.hopper.ring import Ring, new_barriers
from kcli.kernels.video.layout import BLOCK
from kcli.kernels.video.sparse.block_mask import BlockMask
from kcli.kernels.video.sparse.hopper.consumer import consume
from kcli.kernels.video.sparse.hopper.item import TILE, Call, Item
from kcli.kernels.video.sparse.hopper.producers import load_tiles, schedule
from kcli.kernels.video.sparse.kernel import UNSPECIALISED

_CONSUMERS = gl.constexpr(2)
_Q_STAGES = gl.constexpr(2)
_V_STAGES = gl.constexpr(2)
_FIELDS = gl.constexpr(len(Item._fields))


@gluon.jit
def _new_ring(
    DTYPE: gl.constexpr,
    STAGES: gl.constexpr,
    ROWS: gl.constexpr,
    BLOCK_D: gl.constexpr,
    READERS: gl.constexpr,
) -> Ring:
    buffers = gl.allocate_shared_memory(DTYPE, [STAGES * TILE // ROWS, ROWS, BLOCK_D], swizzled(BLOCK_D))
    return Ring(buffers, new_barriers(STAGES, 1), new_barriers(STAGES, READERS))


@gluon.jit
def _run(
    call: Call,
    keys: tma.tensor_descriptor,
    values: tma.tensor_descriptor,
    HEAD_DIM: gl.constexpr,
    BLOCK_D: gl.constexpr,
    K_STAGES: gl.constexpr,
) -> None:
    # Releasing Q also frees the item's place in the mailbox, so the two loaders do it too.
    q = _new_ring(keys.dtype, _Q_STAGES, BLOCK, BLOCK_D, _CONSUMERS + 2)
    k = _new_ring(keys.dtype, K_STAGES, TILE, BLOCK_D, _CONSUMERS)
    v = _new_ring(keys.dtype, _V_STAGES, TILE, BLOCK_D, _CONSUMERS)
    items = new_mailbox(_Q_STAGES, _FIELDS)
    fence_async_shared()
    # After the roles: the warps of each but the first, and their threads' registers.
    gl.warp_specialize(
        [
            (consume, (call, items, q, k, v, gl.constexpr(0), HEAD_DIM)),
            (consume, (call, items, q, k, v, gl.constexpr(1), HEAD_DIM)),
            (schedule, (call, items, q, HEAD_DIM)),
            (load_tiles, (call, items, q, keys, k)),
            (load_tiles, (call, items, q, values, v)),
        ],
        [4, 1, 1, 1],
        [232, 40, 40, 40],
    )


@gluon.jit(do_not_specialize=UNSPECIALISED)
def hopper_sparse_kernel(
    q_ptr: gl.tensor,
    out_ptr: gl.tensor,
    lse_ptr: gl.tensor,  # or None
    perm_ptr: gl.tensor,
    key_lens_ptr: gl.tensor,  # or None
    tickets_ptr: gl.tensor,
    mask: BlockMask,
    keys: tma.tensor_descriptor,
    values: tma.tensor_descriptor,
    q_strides: gl.tuple,
    heads: gl.tensor,
    batch_heads: gl.tensor,
    video_start: gl.tensor,
    video_len: gl.tensor,
    tokens: gl.tensor,
    length: gl.tensor,
    scale_log2: gl.tensor,
    HEAD_DIM: gl.constexpr,
    BLOCK_D: gl.constexpr,
    K_STAGES: gl.constexpr,
) -> None:
    # Not through a variable: under Triton 3.6, a None would then be no constant to the other warps.
    _run(
        Call(
            q_ptr,
            out_ptr,
            lse_ptr,
            perm_ptr,
            key_lens_ptr,
            tickets_ptr,
            mask,
            q_strides,
            heads,
            batch_heads,
            video_start,
            video_len,
            tokens,
            length,
            scale_log2,
        ),
        keys,
        values,
        HEAD_DIM,
        BLOCK_D,
        K_STAGES,
    )
