"""ColossalAI's decoding call, as an adapter over `paged_decode`."""

from torch import Tensor

from kcli.kernels.paged.cache import check_caches, check_heads, check_same_head_dim, check_tables
from kcli.kernels.paged.decode.function import decode_into
from kcli.kernels.runtime.arguments import (
    FLOAT_DTYPES,
    check_count,
    check_number,
    check_tensor,
    check_writable,
)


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
    alibi_slopes: Tensor | None = None,
    sm_scale: float | None = None,
    kv_group_num: int = 1,
    q_len: int = 1,
    use_new_kcache_layout: bool = False,
) -> Tensor:
    """q [B·q_len, H, D] gives [B·q_len, H·D], or fills and returns `output`, which has either shape.

    With `use_new_kcache_layout`, K is [pages, Hkv, D/x, S, x], where x channels are 16 bytes.
    `block_size` and `kv_group_num` are checked against the tensors. `max_seq_len_in_batch` and the two
    scratch tensors are accepted and not needed.
    """
    check_tensor("q", q, ("batch", "heads", "head_dim"), FLOAT_DTYPES)
    queries, heads, head_dim = q.shape
    q_len, chunked_keys = check_count("q_len", q_len), bool(use_new_kcache_layout)
    if q_len == 0 or queries % q_len:
        raise ValueError(f"q_len is {q_len}, which does not divide q's {queries} rows")
    by_sequence = q.view(queries // q_len, q_len, heads, head_dim)
    check_caches(by_sequence, k_cache, v_cache, chunked_keys=chunked_keys)
    check_tables(len(by_sequence), kv_seq_len, block_tables, q.device)
    check_heads(q, v_cache)
    check_same_head_dim(q, v_cache)
    _, kv_heads, page_size, _ = v_cache.shape
    if block_size != page_size:
        raise ValueError(f"block_size is {block_size}, but k_cache has pages of {page_size} tokens")
    if kv_group_num != heads // kv_heads:
        raise ValueError(
            f"kv_group_num is {kv_group_num}, but q's {heads} heads over k_cache's {kv_heads} "
            f"make groups of {heads // kv_heads}"
        )
    if output is None:
        output = q.new_empty((queries, heads * head_dim))
    else:
        shape = q.shape if getattr(output, "ndim", None) == 3 else (queries, heads * head_dim)
        check_tensor("output", output, shape, (q.dtype,), q.device)
        check_writable("output", output)
    scale = None if sm_scale is None else check_number("sm_scale", float(sm_scale))
    decode_into(
        by_sequence,
        k_cache,
        v_cache,
        kv_seq_len,
        block_tables,
        output.view(by_sequence.shape),
        None,
        alibi_slopes,
        scale=scale,
        chunked_keys=chunked_keys,
    )
    return output
