"""FlashInfer's ways to decode. Planning happens in `prepare`, which is not timed."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from kcli.api import Inputs, Provider, Unsupported, require_one_of
from kcli.plugins.paged.decode.calls import call
from kcli.plugins.paged.decode.peers import for_peer, require_one_token

_WORKSPACE_BYTES = 256 << 20


@functools.cache
def _workspace(device: torch.device, path: str) -> Tensor:
    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)


def _require_case(q: Tensor, k_cache: Tensor, v_cache: Tensor) -> None:
    require_one_of("the dtype", q.dtype, (torch.float16, torch.bfloat16))
    require_one_of("the head size", q.shape[-1], (64, 128, 256))
    if k_cache.stride() != v_cache.stride():
        raise Unsupported("K's and V's strides differ")


def _page_lists(seq_lens: Tensor, block_tables: Tensor, page_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """FlashInfer's table: where each sequence's pages begin, the pages, and the last one's length."""
    in_use = block_tables >= 0
    first_pages = torch.nn.functional.pad(in_use.sum(1).cumsum(0), (1, 0)).int()
    return first_pages, block_tables[in_use], (seq_lens - 1) % page_size + 1


def _new_tokens(q: Tensor, seq_lens: Tensor) -> int:
    if q.ndim == 4 and seq_lens.min() < q.shape[1]:
        raise Unsupported("a sequence is shorter than its new tokens")
    return q.shape[1] if q.ndim == 4 else 1


def _plan_decoder(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    scale: float,
    path: str,
    **fp8_scales: float,
) -> Inputs:
    import flashinfer

    _require_case(q, k_cache, v_cache)
    (heads, head_dim), (_, kv_heads, page_size, _) = q.shape[-2:], k_cache.shape
    if path == "cuda-cores":
        require_one_token(q)
        require_one_of("the group", heads // kv_heads, (1, 2, 3, 4, 8))
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        _workspace(q.device, path), "HND", use_tensor_cores=path == "tensor-cores"
    )
    wrapper.plan(
        *_page_lists(seq_lens, block_tables, page_size),
        heads,
        kv_heads,
        head_dim,
        page_size,
        q_data_type=q.dtype,
        kv_data_type=k_cache.dtype,
        sm_scale=scale,
        q_len_per_req=_new_tokens(q, seq_lens),
    )
    return {
        "function": wrapper.run,
        "q": q.flatten(0, -3),
        "paged_kv_cache": (k_cache, v_cache),
        **fp8_scales,
    }


def _plan_cascade(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    prefix_len: int,
    scale: float,
) -> Inputs:
    import flashinfer

    _require_case(q, k_cache, v_cache)
    (batch, heads, head_dim), (_, kv_heads, page_size, _) = q.shape, k_cache.shape
    if prefix_len == 0 or (seq_lens == prefix_len).any():
        raise Unsupported("the prefix or a suffix is empty")
    prefix_pages = prefix_len // page_size
    shared = _page_lists(seq_lens.new_tensor([prefix_len]), block_tables[:1, :prefix_pages], page_size)
    own = _page_lists(seq_lens - prefix_len, block_tables[:, prefix_pages:], page_size)
    first_queries = [seq_lens.new_tensor([0, batch]), seq_lens.new_tensor(range(batch + 1))]
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(2, _workspace(q.device, "cascade"), "HND")
    wrapper.plan(
        first_queries,
        *zip(shared, own, strict=True),
        heads,
        kv_heads,
        head_dim,
        page_size,
        q_data_type=q.dtype,
        kv_data_type=q.dtype,
        sm_scale=scale,
    )
    return {"function": wrapper.run, "q": q, "paged_kv_cache": (k_cache, v_cache)}


def _prepare_xqa(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    scale: float,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> Inputs:
    from flashinfer.decode import xqa_batch_decode_with_kv_cache

    _require_case(q, k_cache, v_cache)
    require_one_of("the page size", k_cache.shape[2], (16, 32, 64, 128))
    if torch.cuda.get_device_capability(q.device) < (9, 0):
        raise Unsupported("it needs a Hopper GPU or newer")
    require_one_of("the cache's dtype", k_cache.dtype, (q.dtype, torch.float8_e4m3fn))
    tokens, mask = _new_tokens(q, seq_lens), None
    if tokens > 32:
        raise Unsupported("it is compared with up to 32 new tokens")
    if tokens > 1:  # a bit for each new token that a query sees
        mask = ((2 << torch.arange(tokens, device=q.device)) - 1).int().repeat(len(q), 1)[..., None]
    return {
        "function": xqa_batch_decode_with_kv_cache,
        "query": q.flatten(0, -3).contiguous(),
        "kv_cache": (k_cache, v_cache),
        "workspace_buffer": _workspace(q.device, "xqa"),
        "block_tables": block_tables,
        "seq_lens": seq_lens,
        "max_seq_len": int(seq_lens.max()),
        "bmm1_scale": scale * k_scale,
        "bmm2_scale": v_scale,
        "q_len_per_req": tokens,
        "mask": None if mask is None else mask.view(torch.uint16),
        "kv_layout": "HND",
    }


def _provider(prepare: Callable[..., Inputs]) -> Provider:
    return Provider(
        call,
        for_peer(prepare, "k_scale", "v_scale"),
        note="planning is not timed",
        requires="flashinfer",
        gpu_only=True,
        finish=lambda out, inputs: out.view(inputs["q"].shape),
    )


DECODERS = {
    **{
        path: _provider(functools.partial(_plan_decoder, path=path))
        for path in ("cuda-cores", "tensor-cores")
    },
    "xqa": _provider(_prepare_xqa),
}
CASCADE = _provider(_plan_cascade)
