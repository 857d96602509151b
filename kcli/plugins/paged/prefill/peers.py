"""Other prefill kernels. Planning and copying happen in `prepare`, which is not timed."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kcli.api import Inputs, Provider, Unsupported, require_one_of
from kcli.kernels.runtime.integers import next_power_of_2
from kcli.plugins.common import cudnn_attention
from kcli.plugins.paged import fa3_paths, flashinfer_paths
from kcli.plugins.paged.peers import (
    UNPAGED,
    eager,
    for_peer,
    planned,
    require_head_dim_up_to,
    require_hopper,
    require_same_head_dim,
)
from kcli.plugins.paged.prefill.calls import prepare_reference
from kcli.references.paged.decode import unpage

# As vLLM's backend calls its Triton kernel: small batches of decodes are split into this many segments.
_VLLM_SEGMENTS, _VLLM_MIN_GRID = 16, 128
_MOST_EAGER_PAIRS = 1 << 22  # of a token and a key of any sequence, since it takes the sequences in turn


def _packed(
    plan: Callable[..., Callable[[], Tensor]], library: str, *options: str, **choices: object
) -> Provider:
    def prepared(**inputs: Any) -> Inputs:
        if inputs["cu_seqlens_q"][-1] != len(inputs["q"]) or not inputs["seq_lens"].all():
            raise Unsupported("it is not compared with padding rows or empty sequences")
        return {"function": plan(**inputs, **choices)}

    return planned(prepared, library, *options)


def _plan_flashinfer(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    scale: float,
    causal: bool,
    backend: str,
    **fp8_scales: float,
) -> Callable[[], Tensor]:
    import flashinfer

    flashinfer_paths.require_case(q, k_cache, v_cache, [(512, 512), (192, 128)] if backend == "fa2" else [])
    (_, heads, head_dim), (_, kv_heads, page_size, _) = q.shape, k_cache.shape
    *pages, last_page = flashinfer_paths.page_lists(seq_lens, block_tables, page_size)
    options = {"causal": causal, "sm_scale": scale, "q_data_type": q.dtype, "kv_data_type": k_cache.dtype}
    if backend == "holistic":  # its persistent kernel for mixed batches
        wrapper = flashinfer.BatchAttention("HND", device=q.device)
        wrapper.plan(
            cu_seqlens_q, *pages, seq_lens, heads, kv_heads, head_dim, head_dim, page_size, **options
        )
        return lambda: wrapper.run(q, (k_cache, v_cache), **fp8_scales)[0]
    if backend == "fa3":
        require_hopper(q)
        require_one_of("the cache's dtype", k_cache.dtype, (q.dtype,))
    workspace = flashinfer_paths.workspace(q.device, backend)
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "HND", backend=backend)
    sizes = heads, kv_heads, head_dim, page_size
    wrapper.plan(cu_seqlens_q, *pages, last_page, *sizes, head_dim_vo=v_cache.shape[3], **options)
    return functools.partial(wrapper.run, q, (k_cache, v_cache), **fp8_scales)


def _plan_vllm_triton(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    scale: float,
    causal: bool,
    window_left: int | None = None,
    softcap: float | None = None,
) -> Callable[[], Tensor]:
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention

    require_same_head_dim(k_cache, v_cache)
    if q.stride(2) != 1:
        raise Unsupported("its rows must be contiguous")
    segments = _VLLM_MIN_GRID // k_cache.shape[1], q.shape[1], _VLLM_SEGMENTS
    attend = functools.partial(
        unified_attention,
        q,
        k_cache.transpose(1, 2),
        v_cache.transpose(1, 2),
        cu_seqlens_q=cu_seqlens_q,
        max_seqlen_q=int(cu_seqlens_q.diff().max()),
        seqused_k=seq_lens,
        max_seqlen_k=int(seq_lens.max()),
        softmax_scale=scale,
        causal=causal,
        window_size=(-1, -1) if window_left is None else (window_left, 0),
        block_table=block_tables.clamp_min(0),
        softcap=softcap or 0.0,
        **dict.fromkeys(("q_descale", "k_descale", "v_descale")),
        seq_threshold_3D=segments[0],
        num_par_softmax_segments=_VLLM_SEGMENTS,
        softmax_segm_output=q.new_empty((*segments, next_power_of_2(q.shape[2])), dtype=torch.float32),
        softmax_segm_max=q.new_empty(segments, dtype=torch.float32),
        softmax_segm_expsum=q.new_empty(segments, dtype=torch.float32),
    )

    def run() -> Tensor:
        attend(out=(out := q.new_empty(q.shape)))
        return out

    return run


@for_peer
def _prepare_cudnn(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    scale: float,
    causal: bool,
) -> Inputs:
    require_one_of("the dtype", q.dtype, (torch.float16, torch.bfloat16))
    require_head_dim_up_to(256, q)
    length, tokens = int(seq_lens[0]), len(q) // len(seq_lens)
    if (seq_lens != length).any() or (cu_seqlens_q.diff() != tokens).any():
        raise Unsupported("through SDPA it takes only sequences of one size")
    if causal and tokens not in (1, length):
        raise Unsupported("through SDPA it has no causal mask for a chunk")
    key, value = (unpage(cache, block_tables)[:, :, :length].contiguous() for cache in (k_cache, v_cache))
    query = q.unflatten(0, (-1, tokens)).transpose(1, 2).contiguous()
    return {"query": query, "key": key, "value": value, "is_causal": causal and tokens > 1, "scale": scale}


def _prepare_eager(**inputs: Any) -> Inputs:
    if inputs["q"].is_cuda and len(inputs["q"]) * int(inputs["seq_lens"].sum()) > _MOST_EAGER_PAIRS:
        raise Unsupported("it would take longer than all the others together")
    return prepare_reference(**inputs)


EAGER = eager(_prepare_eager)
FA3 = {
    path: _packed(fa3_paths.plan, "vllm", "window_left", "softcap", splits=splits)
    for path, splits in fa3_paths.SPLITS.items()
}
FLASHINFER = {
    path: _packed(_plan_flashinfer, "flashinfer", "k_scale", "v_scale", backend=path)
    for path in ("fa2", "fa3", "holistic")
}
VLLM_TRITON = dataclasses.replace(_packed(_plan_vllm_triton, "vllm", "window_left", "softcap"), note="")
CUDNN = Provider(
    cudnn_attention,
    _prepare_cudnn,
    note=UNPAGED,
    gpu_only=True,
    finish=lambda out, _: out.transpose(1, 2).flatten(0, 1),
)
