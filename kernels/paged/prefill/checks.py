"""`paged_attention`'s arguments on the host, and the checks on them."""

from typing import NamedTuple

from torch import Tensor

from kcli.kernels.paged.cache import check_caches, check_heads, check_options, check_output, check_tables
from kcli.kernels.paged.prefill.workspace import MAX_COUNT
from kcli.kernels.runtime.arguments import FLOAT_DTYPES, INDEX_DTYPES, check_tensor

_MAX_ROWS = 1 << 27  # tokens · heads. Even in items of 16 rows, their tickets fit a counter


class Tensors(NamedTuple):
    """In the order of `Pointers`."""

    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    cu_seqlens_q: Tensor
    seq_lens: Tensor
    block_tables: Tensor
    out: Tensor
    lse: Tensor | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    key_mask: Tensor | None
    first_keys: Tensor | None


class Options(NamedTuple):
    causal: bool
    scale: float | None
    window_left: int | None
    softcap: float | None
    k_factor: float | None
    v_factor: float | None
    batch_invariant: bool


def limits(q: Tensor, k_cache: Tensor) -> tuple[int, int]:
    """The most tokens and sequences."""
    return _MAX_ROWS // q.shape[1], MAX_COUNT // 4 // k_cache.shape[1]


def check_call(tensors: Tensors, options: Options) -> None:
    q, k_cache, v_cache, starts, seq_lens = tensors[:5]
    check_tensor("q", q, ("tokens", "heads", "head_dim"), FLOAT_DTYPES)
    check_caches(q, k_cache, v_cache)
    check_heads(q, v_cache)
    check_tensor("seq_lens", seq_lens, ("batch",), INDEX_DTYPES, q.device)
    check_tables(len(seq_lens), seq_lens, tensors.block_tables, q.device)
    check_tensor("cu_seqlens_q", starts, (len(seq_lens) + 1,), INDEX_DTYPES, q.device)
    if tensors.first_keys is not None:
        check_tensor("first_keys", tensors.first_keys, (len(seq_lens),), INDEX_DTYPES, q.device)
    check_output(tensors.out, q, v_cache.shape[3], q.dtype)
    check_options(tensors, options)
    for name, given in (("window_left", options.window_left), ("alibi_slopes", tensors.alibi_slopes)):
        if given is not None and not options.causal:
            raise ValueError(f"{name} cannot go with causal=False")
    max_tokens, max_batch = limits(q, k_cache)
    if len(q) > max_tokens:
        raise ValueError(
            f"q has {len(q)} tokens, but with {q.shape[1]} heads it may have at most {max_tokens}"
        )
    if len(seq_lens) > max_batch:
        raise ValueError(f"seq_lens has {len(seq_lens)} sequences, but may have at most {max_batch}")
