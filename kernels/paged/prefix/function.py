"""`shared_prefix_decode`, as cascade attention.

One sequence's few queries leave the tensor cores idle while its keys stream in. The batch's queries together
fill them, and read the prefix once. A second launch takes each sequence's suffix, and a third merges.
"""

from typing import Literal, overload

import torch
from torch import Tensor

from kcli.kernels.merge.states import merge_into
from kcli.kernels.paged.decode.function import decode_into
from kcli.kernels.paged.prefix.launch import prepare_prefix
from kcli.kernels.runtime.arguments import check_count
from kcli.kernels.runtime.device import launch_guard
from kcli.kernels.runtime.gradients import no_backward, refuse_gradient
from kcli.kernels.runtime.operation import outside_graphs


@overload
def shared_prefix_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    prefix_len: int,
    *,
    scale: float | None = None,
    return_lse: Literal[False] = False,
) -> Tensor: ...
@overload
def shared_prefix_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    prefix_len: int,
    *,
    scale: float | None = None,
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...
@outside_graphs
def shared_prefix_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    prefix_len: int,
    *,
    scale: float | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`paged_decode` for sequences that share their first `prefix_len` tokens, a whole number of pages.

    Row 0 of `block_tables` names those pages; the other rows' entries for them are not read. `seq_lens`
    includes the prefix. A shorter sequence, such as a padding row of length 0, sees only that much of it.
    """
    tensors, scale = (q, k_cache, v_cache, seq_lens, block_tables), None if scale is None else float(scale)
    launches, partials = prepare_prefix(tensors, (check_count("prefix_len", prefix_len), scale))
    batch, heads, _ = q.shape
    out = q.new_empty(q.shape)
    lse = q.new_empty((heads, batch), dtype=torch.float32) if return_lse else None
    if launches:
        outputs = q.new_empty((partials, *q.shape), dtype=torch.float32)  # so that a result is rounded once
        lses = outputs.new_empty((partials, heads, batch))
        with launch_guard("q", q):
            for launch in launches:
                launch(*tensors, outputs, lses)
        merge_into(outputs, lses, out, lse)
        refuse_gradient(no_backward("shared_prefix_decode"), tensors, (out, lse))
    else:
        decode_into(*tensors, out, lse, scale=scale)
    return out if lse is None else (out, lse)
