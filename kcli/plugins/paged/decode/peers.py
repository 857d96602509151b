"""Other decoders. Planning and copying happen in `prepare`, which is not timed."""

import functools
import importlib.util
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kcli.api import Inputs, Provider, Unsupported, require_one_of
from kcli.plugins.common import cudnn_attention
from kcli.plugins.paged.decode.calls import prepare_reference
from kcli.plugins.paged.peers import (
    UNPAGED,
    call,
    eager,
    for_peer,
    require_head_dim_up_to,
    require_one_token,
    require_same_head_dim,
)
from kcli.references.paged.decode import unpage


@for_peer
def _prepare_sdpa(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, seq_lens: Tensor, block_tables: Tensor, scale: float
) -> Inputs:
    require_one_token(q)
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
    require_head_dim_up_to(256, arguments["query"])
    return cudnn_attention(**arguments).squeeze(2)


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


@for_peer
def _prepare_colossalai(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, seq_lens: Tensor, block_tables: Tensor, scale: float
) -> Inputs:
    if tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9):
        raise Unsupported("it uses block pointers, which Triton 3.9 removed")
    require_one_token(q)
    require_same_head_dim(k_cache, v_cache)
    (_, heads, head_dim), (_, kv_heads, page_size, _) = q.shape, k_cache.shape
    require_one_of("the head size", head_dim, (32, 64, 128, 256))
    require_one_of("the page size", page_size, (16, 32, 64, 128))
    if not seq_lens.all():
        raise Unsupported("a sequence is empty")
    decode = functools.partial(
        _colossalai_decoder(),
        q,
        k_cache,
        v_cache,
        seq_lens,
        block_tables,
        page_size,
        int(seq_lens.max()),
        sm_scale=scale,
        kv_group_num=heads // kv_heads,
    )
    return {"function": lambda: decode().view(q.shape)}


EAGER = eager(prepare_reference)
SDPA = {
    "default": Provider(_sdpa, _prepare_sdpa, note=UNPAGED),
    "cudnn": Provider(_sdpa_cudnn, _prepare_sdpa, note=UNPAGED, gpu_only=True),
}
COLOSSALAI = Provider(call, _prepare_colossalai, requires="colossalai", gpu_only=True)
