"""Other MLA decoders. Planning and copying happen in `prepare`, which is not timed."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kcli.api import Inputs, Provider, Unsupported, require_one_of
from kcli.plugins.paged import fa3_paths, flashinfer_paths
from kcli.plugins.paged.peers import new_tokens, planned, require_hopper


def _latent(
    plan: Callable[..., Callable[[], Tensor]], library: str, *options: str, **choices: object
) -> Provider:
    """`plan` gets q as [B, T, H, width], and the cache as that of a decoder with one KV head."""

    def planning(q: Tensor, seq_lens: Tensor, **rest: Any) -> Inputs:
        require_one_of("the dtype", q.dtype, (torch.float16, torch.bfloat16))
        require_one_of("the pair of widths", (rest["v_cache"].shape[3], q.shape[-1]), ((512, 576),))
        if not (q.is_contiguous() and rest["k_cache"].is_contiguous()):
            raise Unsupported("it is compared only on contiguous tensors")
        if not seq_lens.all():
            raise Unsupported("a sequence is empty")
        queries = q.view(len(q), new_tokens(q, seq_lens), *q.shape[-2:])
        return {"function": plan(queries, seq_lens=seq_lens, **rest, **choices)}

    decoder = planned(planning, library, *options)

    def prepare(kv_cache: Tensor, latent_dim: int, kv_scale: float | None = None, **rest: Any) -> Inputs:
        assert decoder.prepare
        keys = kv_cache[:, None]
        return decoder.prepare(k_cache=keys, v_cache=keys[..., :latent_dim], k_scale=kv_scale, **rest)

    return dataclasses.replace(decoder, prepare=prepare)


def _plan_flashmla(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, seq_lens: Tensor, block_tables: Tensor, scale: float
) -> Callable[[], Tensor]:
    require_hopper(q)
    require_one_of("the page size", k_cache.shape[2], (64,))
    import vllm._flashmla_C  # noqa: F401 - registers the operations
    from vllm.third_party.flashmla.flash_mla_interface import flash_mla_with_kvcache, get_mla_metadata

    paged = k_cache[:, 0, :, None], block_tables.clamp_min(0), seq_lens
    decode = functools.partial(
        flash_mla_with_kvcache,
        q,
        *paged,
        v_cache.shape[3],
        get_mla_metadata()[0],
        softmax_scale=scale,
        causal=True,
    )
    decode()  # its first call plans
    return lambda: decode()[0]


def _plan_flashinfer(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    scale: float,
    backend: str,
    k_scale: float | None = None,
) -> Callable[[], Tensor]:
    from flashinfer.mla import BatchMLAPagedAttentionWrapper

    if backend == "fa3" or k_scale:
        require_hopper(q)
    if k_scale:
        require_one_of(
            "the pair of dtypes", (q.dtype, k_cache.dtype), ((torch.bfloat16, torch.float8_e4m3fn),)
        )
    (batch, tokens, heads, width), (_, _, page_size, latent_dim) = q.shape, v_cache.shape
    starts, widths = seq_lens.new_tensor(range(batch + 1)) * tokens, (latent_dim, width - latent_dim)
    pages = flashinfer_paths.page_lists(seq_lens, block_tables, page_size)[:2]
    wrapper = BatchMLAPagedAttentionWrapper(flashinfer_paths.workspace(q.device, backend), backend=backend)
    wrapper.plan(
        starts, *pages, seq_lens, heads, *widths, page_size, tokens > 1, scale, q.dtype, k_cache.dtype
    )
    parts = (
        *(part.contiguous() for part in q.flatten(0, 1).split(widths, -1)),
        *k_cache[:, 0].split(widths, -1),
    )
    return functools.partial(wrapper.run, *parts, ckv_scale=k_scale, kpe_scale=k_scale)


def _plan_fa3(q: Tensor, k_cache: Tensor, v_cache: Tensor, **rest: Any) -> Callable[[], Tensor]:
    """As in vLLM's FLASH_ATTN_MLA: the rotary parts are its q and K, and the latent query meets V."""
    latent_dim = v_cache.shape[3]
    attend = fa3_paths.plan_even(
        q[..., latent_dim:], k_cache=k_cache[..., latent_dim:], v_cache=v_cache, **rest
    )
    return functools.partial(attend, q_v=q[..., :latent_dim].flatten(0, 1))


FLASHMLA = _latent(_plan_flashmla, "vllm")
FLASHINFER = {
    path: _latent(_plan_flashinfer, "flashinfer", "k_scale", backend=path) for path in ("fa2", "fa3")
}
FA3 = {path: _latent(_plan_fa3, "vllm", splits=splits) for path, splits in fa3_paths.SPLITS.items()}
