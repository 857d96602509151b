"""`mta_attention`: the public call, and the checks on its arguments."""

import torch
from torch import Tensor

from kcli.kernels.mta.layer.cache import MTACache
from kcli.kernels.mta.layer.operands import Weights
from kcli.kernels.mta.layer.operation import attend
from kcli.kernels.mta.layer.step import step
from kcli.kernels.runtime.arguments import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    autocast,
    autocast_dtype,
    check_number,
    check_tensor,
)

MAX_HEADS = 128  # a CTA holds a row of every head, and their mixes; half as many in fp32
MAX_HEAD_DIM = 256
MAX_KEYS = 2_000_000  # a grid's last axis ends at 65,535 tiles of 32
MAX_CONV_SIZE = 16, 49  # a warp holds a Toeplitz matrix for each row of the weight, over a window of 64 keys


def mta_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    pre_conv: Tensor | None = None,
    pre_mix: Tensor | None = None,
    post_conv: Tensor | None = None,
    post_mix: Tensor | None = None,
    scale: float | None = None,
    doc_ids: Tensor | None = None,
    cache: MTACache | None = None,
) -> Tensor:
    """Causal attention whose scores, and then whose probabilities, are convolved and mixed across heads.

    q is [B, H, queries, D], and k and v are [B, Hkv, L, D]. A q that is shorter than k holds the last
    positions, and its first cq − 1 rows for each convolution are only context: drop them from the result.
    In `doc_ids` [B, L], a run of equal ids is a document, and a negative id is padding. With a `cache`, q, k
    and v are the new tokens. docs/training.md describes the arguments.

    Returns q's shape. Gradients go to every tensor, and memory grows linearly in L. Under autocast all
    tensors take its dtype.
    """
    check_tensor("q", q, ("batch", "heads", "queries", "head_dim"), FLOAT_DTYPES)
    weights = Weights(pre_conv, pre_mix, post_conv, post_mix)
    if dtype := autocast_dtype(q):
        q, k, v = (autocast(tensor, dtype) for tensor in (q, k, v))
        weights = Weights(*(autocast(weight, dtype) for weight in weights))
    batch, heads, queries, head_dim = q.shape
    check_sizes(heads, head_dim)
    if q.dtype == torch.float32 and heads > MAX_HEADS // 2:
        raise ValueError(f"there are {heads} heads, but fp32 allows {MAX_HEADS // 2}: use fp16 or bf16")
    like_q = (q.dtype,), q.device
    check_tensor("k", k, (batch, "kv_heads", "keys", head_dim), *like_q)
    check_tensor("v", v, k.shape, *like_q)
    _, kv_heads, keys, _ = k.shape
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"k has {kv_heads} heads, which does not divide q's {heads}")
    if keys > MAX_KEYS:
        raise ValueError(f"k has {keys:,} positions, but must have at most {MAX_KEYS:,}")
    if queries > keys:
        raise ValueError(f"q has {queries} positions, but must have at most k's {keys}")
    for name, conv in (("pre_conv", weights.pre_conv), ("post_conv", weights.post_conv)):
        if conv is not None:
            check_tensor(name, conv, (heads, 1, "queries", "keys"), *like_q)
            check_conv_size(name, conv.shape[2], conv.shape[3])
    for name, mix in (("pre_mix", weights.pre_mix), ("post_mix", weights.post_mix)):
        if mix is not None:
            check_tensor(name, mix, (heads, heads), *like_q)
    if doc_ids is not None:
        check_tensor("doc_ids", doc_ids, (batch, keys), INDEX_DTYPES, q.device)
    scale = head_dim**-0.5 if scale is None else check_number("scale", scale)
    if cache is not None:
        return _attend_with_cache(q, k, v, weights, doc_ids, scale, cache)
    if 0 < queries < keys and queries <= (context := weights.context):
        raise ValueError(
            f"q has {queries} of k's {keys} positions, but each row also depends on the {context} queries "
            f"before it: use an MTACache, or pass q[:, :, -{context + 1}:], and take the last row"
        )
    return attend(q, k, v, *weights, doc_ids, scale)


def _attend_with_cache(
    q: Tensor, k: Tensor, v: Tensor, weights: Weights, doc_ids: Tensor | None, scale: float, cache: MTACache
) -> Tensor:
    if not isinstance(cache, MTACache):
        raise TypeError(f"cache is a {type(cache).__name__}, but must be an MTACache")
    if (tokens := q.shape[2]) != k.shape[2]:
        raise ValueError(
            f"q has {tokens} positions and k {k.shape[2]}, but with a cache both hold the new tokens"
        )
    if cache.capacity > MAX_KEYS:
        raise ValueError(f"the cache's capacity is {cache.capacity:,}, but must be at most {MAX_KEYS:,}")
    held = cache.tensors_for(q, k, weights.context)
    if q.numel() == 0:
        return q.new_empty(q.shape)
    if (tokens > 1 or doc_ids is not None) and not held.lengths.any():
        out = attend(q, k, v, *weights, doc_ids, scale)
        cache.fill(held, q, k, v, doc_ids)
        return out
    if doc_ids is not None:
        raise ValueError("doc_ids come only with the prompts, but the cache is not empty: call its reset()")
    cache.reserve(tokens)

    def append(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        step(out := q.new_empty(q.shape), q, k, v, *held, *weights, scale)
        return out

    if tokens == 1:
        return append(q, k, v)
    return torch.cat(list(map(append, q.split(1, 2), k.split(1, 2), v.split(1, 2))), dim=2)


def check_sizes(heads: int, head_dim: int) -> None:
    if not 1 <= heads <= MAX_HEADS:
        raise ValueError(f"there are {heads} heads, but there must be 1 to {MAX_HEADS}")
    if not 1 <= head_dim <= MAX_HEAD_DIM:
        raise ValueError(f"the head size is {head_dim}, but must be 1 to {MAX_HEAD_DIM}")


def check_conv_size(name: str, queries: int, keys: int) -> None:
    if keys % 2 == 0:
        raise ValueError(f"{name} is {keys} keys wide, but that must be odd, to centre on a key")
    if queries == 0:
        raise ValueError(f"{name} spans 0 queries, but must span at least 1")
    most_queries, most_keys = MAX_CONV_SIZE
    if queries > most_queries or keys > most_keys:
        raise ValueError(f"{name} is {queries} × {keys}, but must be at most {most_queries} × {most_keys}")
