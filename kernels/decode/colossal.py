"""ColossalAI's decoding call, as an adapter over `paged_decode`."""

from torch import Tensor

from kcli.kernels.common.arguments import check_tensor, check_writable
from kcli.kernels.decode.attend import Problem
from kcli.kernels.decode.paged import check_arguments, decode_into


def flash_decoding_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    kv_seq_len: Tensor,
    block_tables: Tensor,
    block_size: int,
    max_seq_len_in_batch: int | None = None,
    output: Tensor | None = None,
    mid_output: Tensor | None = None,
    mid_output_lse: Tensor | None = None,
    *,
    sm_scale: float | None = None,
    kv_group_num: int = 1,
) -> Tensor:
    """q [B, H, D] gives [B, H·D], or fills and returns `output`, which is [B, H, D] or [B, H·D].

    `block_size` and `kv_group_num` are checked against the tensors. `max_seq_len_in_batch` and the two
    scratch tensors are accepted and not needed.
    """
    check_arguments(q, k_cache, v_cache, kv_seq_len, block_tables, None)
    batch, heads, head_dim = q.shape
    _, kv_heads, page_size, _ = k_cache.shape
    if block_size != page_size:
        raise ValueError(f"block_size is {block_size}, but k_cache has pages of {page_size} tokens")
    if kv_group_num != heads // kv_heads:
        raise ValueError(
            f"kv_group_num is {kv_group_num}, but q's {heads} heads over k_cache's {kv_heads} "
            f"make groups of {heads // kv_heads}"
        )
    if output is None:
        output = q.new_empty((batch, heads * head_dim))
    else:
        shape = q.shape if getattr(output, "ndim", None) == 3 else (batch, heads * head_dim)
        check_tensor("output", output, shape, (q.dtype,), q.device)
        check_writable("output", output)
    decode_into(output.view(q.shape), None, Problem(q, k_cache, v_cache, kv_seq_len, block_tables, sm_scale))
    return output
