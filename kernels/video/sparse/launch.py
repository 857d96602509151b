"""Attention on packed keys and values: by the Gluon kernel where it applies, and else by the plain one."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental.gluon.nvidia import hopper
from triton.tools.tensor_descriptor import TensorDescriptor

from kcli.kernels.common.hopper.layouts import BOX_COLUMNS, swizzled
from kcli.kernels.runtime.device import is_hopper, sm_count
from kcli.kernels.runtime.integers import ceil_div
from kcli.kernels.runtime.launch import compiler_options, specialised_options
from kcli.kernels.video.layout import BLOCK_TOKENS, Video, head_sizes, strides_of
from kcli.kernels.video.problem import configured_for
from kcli.kernels.video.sparse.block_mask import BlockMask
from kcli.kernels.video.sparse.config import sparse_config
from kcli.kernels.video.sparse.hopper.kernel import hopper_sparse_kernel
from kcli.kernels.video.sparse.kernel import sparse_kernel
from kcli.kernels.video.sparse.pack import Packed


class Results(NamedTuple):
    out: Tensor
    lse: Tensor | None


def new_results(q: Tensor, with_lse: bool) -> Results:
    batch, tokens, heads, _ = q.shape
    lse = q.new_empty((batch, heads, tokens), dtype=torch.float32) if with_lse else None
    return Results(q.new_empty(q.shape), lse)


def describe(packed: Tensor, rows: int, columns: int | None = None) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(packed.flatten(0, 2), [rows, columns or packed.shape[3]])


def _suits_gluon(q: Tensor) -> bool:
    """It copies Q in pieces of 16 bytes."""
    *outer, inner = q.stride()
    is_aligned = inner == 1 and not any(size % 8 for size in (*outer, q.shape[3], q.data_ptr() // 2))
    return is_hopper(q.device) and q.itemsize == 2 and is_aligned


def attend(
    q: Tensor,
    perm: Tensor,
    packed: Packed,
    mask: BlockMask,
    video: Video,
    scale_log2: float,
    results: Results,
) -> None:
    batch, tokens, heads, _ = q.shape
    config = configured_for(sparse_config(q.itemsize), q)
    ctas = batch * heads * ceil_div(tokens, BLOCK_TOKENS)
    arguments = video.arguments() | head_sizes(q)
    arguments |= {
        "mask": mask,
        "heads": heads,
        "batch_heads": batch * heads,
        "tokens": tokens,
        "length": mask.kv_indices.shape[3],
        "scale_log2": abs(scale_log2),
    }
    if config.gluon and _suits_gluon(q):
        box = [BLOCK_TOKENS, BOX_COLUMNS.value]
        keys, values = (
            hopper.TensorDescriptor.from_tensor(x.flatten(0, 2), box, swizzled(box[1])) for x in packed[:2]
        )
        hopper_sparse_kernel[(min(ctas, sm_count(q.device)),)](
            q,
            *results,
            perm,
            tickets_ptr=q.new_zeros(1, dtype=torch.int32),
            keys=keys,
            values=values,
            q_strides=tuple(strides_of(q, heads))[:3],
            K_STAGES=config.k_stages,
            **arguments,
            **specialised_options(warpgroups=3),
        )
    else:
        sparse_kernel[(ctas,)](
            q,
            *results,
            perm,
            keys=describe(packed.k, config.block_n),
            values=describe(packed.v, config.block_n),
            q_strides=strides_of(q, heads),
            BLOCK_N=config.block_n,
            **arguments,
            **compiler_options(config),
        )
