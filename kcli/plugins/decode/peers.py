"""Other decoders. Planning and copying happen in `prepare`, which is not timed."""

import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from kcli import references
from kcli.api import Inputs, Provider, Unsupported, require_one_of
from kcli.references.decode import unpage

_WORKSPACE_BYTES = 256 << 20


def _prepare_eager(out: Tensor | None = None, **inputs: Any) -> Inputs:
    if out is not None:
        raise Unsupported("it takes no output buffer")
    return inputs


def _for_peer(prepare: Callable[..., Inputs]) -> Callable[..., Inputs]:
    """Peers do not promise to ignore NaN in a page's unused slots, so those are zeroed for them."""

    def wrapped(return_lse: bool, scale: float | None, **inputs: Any) -> Inputs:
        inputs = _prepare_eager(**inputs)
        if return_lse:
            raise Unsupported("its log-sum-exp is not compared")
        if (inputs["seq_lens"] % inputs["k_cache"].shape[2]).any():
            inputs |= {name: inputs[name].nan_to_num() for name in ("k_cache", "v_cache")}
        return prepare(**inputs, scale=inputs["q"].shape[-1] ** -0.5 if scale is None else scale)

    return wrapped


@_for_peer
def _prepare_sdpa(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, seq_lens: Tensor, block_tables: Tensor, scale: float
) -> Inputs:
    longest = int(seq_lens.max())
    visible = torch.arange(longest, device=q.device) < seq_lens[:, None]
    if not seq_lens.all():
        raise Unsupported("a sequence is empty")
    key, value = (
        unpage(cache, block_tables)[:, :, :longest].nan_to_num().contiguous() for cache in (k_cache, v_cache)
    )
    mask = None if visible.all() else visible[:, None, None]
    return {
        "query": q[:, :, None].contiguous(),
        "key": key,
        "value": value,
        "attn_mask": mask,
        "scale": scale,
    }


def _sdpa(**arguments: Any) -> Tensor:
    return scaled_dot_product_attention(**arguments, enable_gqa=True).squeeze(2)


def _sdpa_cudnn(**arguments: Any) -> Tensor:
    require_one_of("the dtype", arguments["query"].dtype, (torch.float16, torch.bfloat16))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return _sdpa(**arguments)


@functools.cache
def _workspace(device: torch.device, path: str) -> Tensor:
    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)


def _require_flashinfer_case(q: Tensor, k_cache: Tensor, v_cache: Tensor) -> None:
    require_one_of("the dtype", q.dtype, (torch.float16, torch.bfloat16))
    require_one_of("the head size", q.shape[-1], (64, 128, 256))
    if k_cache.stride() != v_cache.stride():
        raise Unsupported("K's and V's strides differ")


def _page_lists(seq_lens: Tensor, block_tables: Tensor, page_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """FlashInfer's table: where each sequence's pages begin, the pages, and the last one's length."""
    in_use = block_tables >= 0
    first_pages = torch.nn.functional.pad(in_use.sum(1).cumsum(0), (1, 0)).int()
    return first_pages, block_tables[in_use], (seq_lens - 1) % page_size + 1


def _plan_flashinfer(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    scale: float,
    path: str,
) -> Inputs:
    import flashinfer

    _require_flashinfer_case(q, k_cache, v_cache)
    (_, heads, head_dim), (_, kv_heads, page_size, _) = q.shape, k_cache.shape
    if path == "cuda-cores":
        require_one_of("the group", heads // kv_heads, (1, 2, 3, 4, 8))
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        _workspace(q.device, path), "HND", use_tensor_cores=path == "tensor-cores"
    )
    wrapper.plan(
        *_page_lists(seq_lens, block_tables, page_size), heads, kv_heads, head_dim, page_size,
        q_data_type=q.dtype, kv_data_type=q.dtype, sm_scale=scale,
    )  # fmt: skip
    return {"function": wrapper.run, "q": q, "paged_kv_cache": (k_cache, v_cache)}


@_for_peer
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

    _require_flashinfer_case(q, k_cache, v_cache)
    (batch, heads, head_dim), (_, kv_heads, page_size, _) = q.shape, k_cache.shape
    if prefix_len == 0 or (seq_lens == prefix_len).any():
        raise Unsupported("the prefix or a suffix is empty")
    prefix_pages = prefix_len // page_size
    shared = _page_lists(seq_lens.new_tensor([prefix_len]), block_tables[:1, :prefix_pages], page_size)
    own = _page_lists(seq_lens - prefix_len, block_tables[:, prefix_pages:], page_size)
    first_queries = [seq_lens.new_tensor([0, batch]), seq_lens.new_tensor(range(batch + 1))]
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(2, _workspace(q.device, "cascade"), "HND")
    wrapper.plan(
        first_queries, *zip(shared, own, strict=True), heads, kv_heads, head_dim, page_size,
        q_data_type=q.dtype, kv_data_type=q.dtype, sm_scale=scale,
    )  # fmt: skip
    return {"function": wrapper.run, "q": q, "paged_kv_cache": (k_cache, v_cache)}


@_for_peer
def _prepare_xqa(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, seq_lens: Tensor, block_tables: Tensor, scale: float
) -> Inputs:
    from flashinfer.decode import xqa_batch_decode_with_kv_cache

    _require_flashinfer_case(q, k_cache, v_cache)
    require_one_of("the page size", k_cache.shape[2], (16, 32, 64, 128))
    if torch.cuda.get_device_capability(q.device) < (9, 0):
        raise Unsupported("it needs a Hopper GPU or newer")
    return {
        "function": xqa_batch_decode_with_kv_cache,
        "query": q.contiguous(),
        "kv_cache": (k_cache, v_cache),
        "workspace_buffer": _workspace(q.device, "xqa"),
        "block_tables": block_tables,
        "seq_lens": seq_lens,
        "max_seq_len": int(seq_lens.max()),
        "bmm1_scale": scale,
        "kv_layout": "HND",
    }


@functools.cache
def _colossalai_decoder() -> Any:
    """Its kernel's file needs only Triton, while importing the package needs an older torch and much else."""
    package = importlib.util.find_spec("colossalai")
    assert package and package.submodule_search_locations
    path = Path(package.submodule_search_locations[0], "kernel", "triton", "flash_decoding.py")
    spec = importlib.util.spec_from_file_location("colossalai_flash_decoding", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.flash_decoding_attention


@_for_peer
def _prepare_colossalai(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, seq_lens: Tensor, block_tables: Tensor, scale: float
) -> Inputs:
    (_, heads, head_dim), (_, kv_heads, page_size, _) = q.shape, k_cache.shape
    require_one_of("the head size", head_dim, (32, 64, 128, 256))
    require_one_of("the page size", page_size, (16, 32, 64, 128))
    if not seq_lens.all():
        raise Unsupported("a sequence is empty")
    decode = functools.partial(
        _colossalai_decoder(), q, k_cache, v_cache, seq_lens, block_tables, page_size, int(seq_lens.max()),
        sm_scale=scale, kv_group_num=heads // kv_heads,
    )  # fmt: skip
    return {"function": lambda: decode().view(q.shape)}


def _call(function: Callable[..., Tensor], **arguments: Any) -> Tensor:
    return function(**arguments)


def _flashinfer(prepare: Callable[..., Inputs]) -> Provider:
    return Provider(_call, prepare, note="planning is not timed", requires="flashinfer", gpu_only=True)


_UNPAGED = "on an unpaged copy, whose making is not timed"

EAGER = Provider(references.paged_decode, _prepare_eager)
SDPA = {
    "default": Provider(_sdpa, _prepare_sdpa, note=_UNPAGED),
    "cudnn": Provider(_sdpa_cudnn, _prepare_sdpa, note=_UNPAGED, gpu_only=True),
}
FLASHINFER = {
    **{
        path: _flashinfer(_for_peer(functools.partial(_plan_flashinfer, path=path)))
        for path in ("cuda-cores", "tensor-cores")
    },
    "xqa": _flashinfer(_prepare_xqa),
}
FLASHINFER_CASCADE = _flashinfer(_plan_cascade)
COLOSSALAI = Provider(_call, _prepare_colossalai, requires="colossalai", gpu_only=True)
