"""Decoding over a cache that is spread across the ranks of a process group.

Each rank attends to its own keys, one all-gather hands every rank all the states, and each merges them.
They merge the same fp32 numbers in the same order, so they agree bit for bit.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from kcli.kernels.merge.states import merge_into
from kcli.kernels.paged.cache import check_plain_call
from kcli.kernels.paged.decode.function import decode_into
from kcli.kernels.runtime.compat import all_gather
from kcli.kernels.runtime.device import launch_guard
from kcli.kernels.runtime.gradients import no_backward, refuse_gradient
from kcli.kernels.runtime.integers import ceil_div
from kcli.kernels.runtime.operation import outside_graphs

_STATE_ALIGNMENT = 16  # elements: Triton vectorises loads only for strides that are multiples of this


@outside_graphs
def context_parallel_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    *,
    group: "dist.ProcessGroup | None" = None,
    scale: float | None = None,
) -> Tensor:
    """`paged_decode` over the keys of all ranks in `group`, by default the whole world. Returns [B, H, D].

    Every rank must call it, with the same q and scale. The caches, `seq_lens` and `block_tables` describe
    this rank's part of each sequence, which may be empty.
    """
    check_plain_call(q, k_cache, v_cache, seq_lens, block_tables)
    if not dist.is_initialized():
        raise RuntimeError("there is no process group: call torch.distributed.init_process_group first")
    ranks = dist.get_world_size(group)
    if ranks < 0:
        raise ValueError(f"group does not include this process, rank {dist.get_rank()}")

    # The output and the log-sum-exp share a buffer, so that one collective carries both.
    batch, heads, head_dim = q.shape
    size = ceil_div(batch * heads * (head_dim + 1), _STATE_ALIGNMENT) * _STATE_ALIGNMENT
    own = q.new_empty(size, dtype=torch.float32)
    scale = None if scale is None else float(scale)
    tensors = q, k_cache, v_cache, seq_lens, block_tables
    with torch.no_grad():
        decode_into(*tensors, *_unpack(own, q), scale=scale, fp32_out=True)
    gathered, out = own.new_empty(ranks * size), q.new_empty(q.shape)
    with launch_guard("q", q):
        all_gather(gathered, own, group)
    merge_into(*_unpack(gathered.view(ranks, size), q), out, None)
    refuse_gradient(no_backward("context_parallel_decode"), tensors, [out])
    return out


def _unpack(packed: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
    """[..., size] as the views [..., B, H, D] and [..., H, B]."""
    batch, heads, _ = q.shape
    outputs, lses = packed[..., : q.numel()], packed[..., q.numel() : q.numel() + heads * batch]
    return outputs.unflatten(-1, q.shape), lses.unflatten(-1, (heads, batch))
