"""`sparse_attention`: the public call, which routes, packs and attends."""

from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from kcli.kernels.common.softmax import LOG2_E
from kcli.kernels.runtime.arguments import INDEX_DTYPES, check_number, check_tensor
from kcli.kernels.runtime.device import launch_guard
from kcli.kernels.runtime.gradients import no_backward, refuse_gradient
from kcli.kernels.runtime.integers import ceil_div
from kcli.kernels.runtime.launch import compiler_options
from kcli.kernels.runtime.operation import outside_graphs
from kcli.kernels.video.layout import BLOCK_TOKENS, BlockLayout, Strides, check_alike
from kcli.kernels.video.problem import configured_for
from kcli.kernels.video.sparse.block_mask import block_mask
from kcli.kernels.video.sparse.config import sparse_config
from kcli.kernels.video.sparse.kernel import sparse_kernel
from kcli.kernels.video.sparse.pack import pack
from kcli.kernels.video.sparse.route import best_blocks, block_means, check_density, check_layout


@outside_graphs
def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: BlockLayout,
    *,
    density: float = 0.1,
    scale: float | None = None,
    route: Tensor | None = None,
) -> Tensor:
    """Attention that is exact on each block's route, and sees every other block as one key. Not causal.

    q, k, v and the result are [batch, tokens, heads, D] in their original order, and `layout` is `reblock`'s.
    docs/kernels.md describes the arguments.
    """
    check_alike(q=q, k=k, v=v)
    q_perm, k_perm = check_layout(layout, q)
    check_density(density)
    batch, tokens, heads, head_dim = q.shape
    video_len = q_perm.shape[2]
    scale_log2 = (head_dim**-0.5 if scale is None else check_number("scale", scale)) * LOG2_E.value
    if route is not None:
        check_tensor(
            "route", route, (batch, heads, video_len // BLOCK_TOKENS, "length"), INDEX_DTYPES, q.device
        )

    with launch_guard("q", q):
        out = q.new_empty(q.shape)
        if batch * heads == 0:
            return out
        q_means = block_means(q, q_perm)
        if route is None:
            route = best_blocks(q_means, block_means(k, k_perm), density)
        packed = pack(k, v, k_perm, q_means.mean(2), scale_log2)
        mask = block_mask(route, packed.entropies)
        config = configured_for(sparse_config(q.itemsize), q)
        sparse_kernel[(batch * heads * ceil_div(tokens, BLOCK_TOKENS),)](
            q,
            out,
            q_perm,
            keys=_tma_descriptor(packed.keys, config.block_n),
            values=_tma_descriptor(packed.values, config.block_n),
            kv_indices_ptr=mask.kv_indices,
            kv_counts_ptr=mask.kv_counts,
            bias_ptr=mask.bias,
            q_strides=Strides(*q.stride()),
            out_strides=Strides(*out.stride()),
            heads=heads,
            video_len=video_len,
            tokens=tokens,
            length=route.shape[3],
            scale_log2=abs(scale_log2),
            HEAD_DIM=head_dim,
            BLOCK_N=config.block_n,
            **compiler_options(config),
        )
    refuse_gradient(no_backward("sparse_attention"), (q, k, v), [out])
    return out


def _tma_descriptor(packed: Tensor, tile: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(packed.flatten(0, 2), [tile, packed.shape[3]])
