"""FlashInfer's ways to decode. Planning happens in `prepare`, which is not timed."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kcli.api import Inputs, Provider, Unsupported, require_one_of
from kcli.plugins.paged.peers import (
    new_tokens,
    planned,
    require_hopper,
    require_one_token,
    require_same_head_dim,
    require_two_levels,
)

_WORKSPACE_BYTES = 256 << 20


@functools.cache
def workspace(device: torch.device, path: str) -> Tensor:
    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)


def require_case(q: Tensor, k_cache: Tensor, v_cache: Tensor, also: Sequence[tuple[int, int]] = ()) -> None:
    """`also` lists further head sizes of K and V that the path takes."""
    require_one_of("the dtype", q.dtype, (torch.float16, torch.bfloat16))
    if (k_cache.shape[3], v_cache.shape[3]) in also:
        return
    require_one_of("the head size", q.shape[-1], (64, 128, 256))
    require_same_head_dim(k_cache, v_cache)
    if k_cache.stride() != v_cache.stride():
        raise Unsupported("K's and V's strides differ")


def page_lists(seq_lens: Tensor, block_tables: Tensor, page_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """FlashInfer's table: where each sequence's pages begin, the pages, and the last one's length."""
    in_use = block_tables >= 0
    first_pages = torch.nn.functional.pad(in_use.sum(1).cumsum(0), (1, 0)).int()
    return first_pages, block_tables[in_use], (seq_lens - 1) % page_size + 1


def _plan_decoder(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    scale: float,
    tensor_cores: bool = True,
    split_keys: int | None = None,
    **fp8_scales: float,
) -> Inputs:
    import flashinfer

    require_case(q, k_cache, v_cache, [(512, 512)] if tensor_cores else [])
    (heads, head_dim), (_, kv_heads, page_size, _) = q.shape[-2:], k_cache.shape
    if not tensor_cores:
        require_one_token(q)
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        workspace(q.device, "decode"), "HND", use_tensor_cores=tensor_cores
    )
    try:
        wrapper.plan(
            *page_lists(seq_lens, block_tables, page_size),
            heads,
            kv_heads,
            head_dim,
            page_size,
            q_data_type=q.dtype,
            kv_data_type=k_cache.dtype,
            sm_scale=scale,
            q_len_per_req=new_tokens(q, seq_lens),
            fixed_split_size=split_keys and max(1, split_keys // page_size),
        )
    except RuntimeError as error:
        if "Unsupported group_size" in str(error):  # asked, since each version takes more sizes
            raise Unsupported(f"it has no kernel for groups of {heads // kv_heads} heads") from None
        if split_keys and "aligned_alloc" in str(error):
            raise Unsupported("so many splits do not fit its workspace") from None
        raise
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
    backend: str,
) -> Inputs:
    """Built from its parts: on Hopper, its own cascade wrapper does not split the prefix among the SMs."""
    import flashinfer

    require_two_levels(seq_lens, prefix_len)
    if backend == "fa3":
        require_hopper(q)
    (batch, heads, head_dim), (_, kv_heads, page_size, _) = q.shape, k_cache.shape
    pages = prefix_len // page_size
    own = (seq_lens - prefix_len, block_tables[:, pages:])
    suffixes = _plan_decoder(q, k_cache, v_cache, *own, scale)["function"]
    prefix = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
        workspace(q.device, "prefix"), "HND", backend=backend
    )
    prefix.plan(
        seq_lens.new_tensor([0, batch]),
        *page_lists(seq_lens.new_tensor([prefix_len]), block_tables[:1, :pages], page_size),
        heads,
        kv_heads,
        head_dim,
        page_size,
        q_data_type=q.dtype,
        kv_data_type=q.dtype,
        sm_scale=scale,
    )

    def cascade(q: Tensor, caches: tuple[Tensor, Tensor]) -> Tensor:
        state: tuple[Tensor, Tensor] = suffixes(q, caches, return_lse=True)
        flashinfer.merge_state_in_place(*state, *prefix.run(q, caches, return_lse=True))
        return state[0]

    return {"function": cascade, "q": q, "caches": (k_cache, v_cache)}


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

    require_case(q, k_cache, v_cache)
    require_one_of("the page size", k_cache.shape[2], (16, 32, 64, 128))
    if torch.cuda.get_device_capability(q.device) < (9, 0):
        raise Unsupported("it needs a Hopper GPU or newer")
    require_one_of("the cache's dtype", k_cache.dtype, (q.dtype, torch.float8_e4m3fn))
    tokens, mask = new_tokens(q, seq_lens), None
    if tokens > 32:
        raise Unsupported("it is compared with up to 32 new tokens")
    if tokens > 1:  # a bit for each new token that a query sees
        mask = ((2 << torch.arange(tokens, device=q.device)) - 1).int().repeat(len(q), 1)[..., None]
    return {
        "function": xqa_batch_decode_with_kv_cache,
        "query": q.flatten(0, -3).contiguous(),
        "kv_cache": (k_cache, v_cache),
        "workspace_buffer": workspace(q.device, "xqa"),
        "block_tables": block_tables,
        "seq_lens": seq_lens,
        "max_seq_len": int(seq_lens.max()),
        "bmm1_scale": scale * k_scale,
        "bmm2_scale": v_scale,
        "q_len_per_req": tokens,
        "mask": None if mask is None else mask.view(torch.uint16),
        "kv_layout": "HND",
    }


def _provider(prepare: Callable[..., Inputs], **choices: object) -> Provider:
    return planned(functools.partial(prepare, **choices), "flashinfer", "k_scale", "v_scale")


DECODERS = {
    "cuda-cores": _provider(_plan_decoder, tensor_cores=False),
    "tensor-cores": _provider(_plan_decoder),
    # Its planner splits no sequence of a large batch, however long.
    **{f"split-{keys}": _provider(_plan_decoder, split_keys=keys) for keys in (1024, 4096)},
    "xqa": _provider(_prepare_xqa),
}
CASCADES = {f"cascade-{backend}": _provider(_plan_cascade, backend=backend) for backend in ("fa2", "fa3")}
