"""What sparse attention is raced against: dense attention, and FlexAttention on the same route."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from kcli.api import Inputs, Provider, Unsupported
from kcli.plugins.common import cudnn_attention
from kcli.plugins.video.quality import fixed_layout
from kcli.references.video.reblock import BLOCK, BlockLayout
from kcli.references.video.sparse import in_blocks, summaries


def _in_half(**inputs: Any) -> list[Tensor]:
    if inputs["q"].dtype == torch.float32:
        raise Unsupported("it takes fp16 and bf16")
    return [inputs[name].transpose(1, 2) for name in "qkv"]


def _for_cudnn(**inputs: Any) -> Inputs:
    if inputs["q"].stride(2) % 8:
        raise Unsupported("it needs rows that are aligned to 16 bytes")
    query, key, value = _in_half(**inputs)
    return {"query": query, "key": key, "value": value}


def every_block_routed(q: Tensor, grid: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """Dense attention's two permutations and route."""
    ids = torch.arange(math.prod(grid), dtype=torch.int32, device=q.device)
    perm, blocks = fixed_layout(ids, q).q_perm, len(ids) // BLOCK
    return perm, perm, ids[:blocks].repeat(*perm.shape[:2], blocks, 1)


def _as_every_block_routed(out: Tensor, inputs: Inputs) -> tuple[Tensor, ...]:
    return out.transpose(1, 2), *every_block_routed(inputs["q"], inputs["grid"])


CUDNN = Provider(cudnn_attention, _for_cudnn, "dense attention", gpu_only=True, finish=_as_every_block_routed)


def _reordered(x: Tensor, perm: Tensor) -> Tensor:
    """[batch, heads, tokens, D] in block order, padded to whole blocks."""
    video = x.take_along_dim(perm.long()[..., None], 2)
    return F.pad(torch.cat([video, x[:, :, perm.shape[2] :]], 2), (0, 0, 0, -x.shape[2] % BLOCK))


def _listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    return chosen.sum(-1, dtype=torch.int32), chosen.argsort(descending=True, stable=True).int()


def _prepare_flex(
    summarise: bool, layout: BlockLayout, route: Tensor, video_start: int, **inputs: Any
) -> Inputs:
    q, k, v = (x.roll(-video_start, 2) for x in _in_half(**inputs))
    tokens, blocks = q.shape[2], route.shape[2]
    sides = (q, layout.q_perm), (k, layout.k_perm), (v, layout.k_perm)
    query, key, value = (_reordered(x, perm) for x, perm in sides)
    rows = query.shape[2]
    routed = route.new_ones((*q.shape[:2], rows // BLOCK, rows // BLOCK), dtype=torch.bool)
    routed[:, :, :blocks, :blocks] = False
    routed.scatter_(3, route.long(), True)
    if not summarise:
        lists = *_listed(routed & False), *_listed(routed)
        return {"query": query, "key": key, "value": value, "block_mask": _block_mask(lists, None)}

    q_blocks, k_blocks, v_blocks = (in_blocks(x, perm).float() for x, perm in sides)
    extra = summaries(q_blocks, k_blocks, v_blocks, q.shape[3] ** -0.5)
    padding = -blocks % BLOCK
    key, value = (
        torch.cat([x, F.pad(summary.to(x), (0, 0, 0, padding))], 2)
        for x, summary in zip((key, value), extra, strict=False)
    )
    gains = F.pad(F.pad(extra[2], (rows, 0)), (0, padding), value=-math.inf)
    gains[:, :, tokens:rows] = -math.inf
    full = F.pad(routed, (0, (blocks + padding) // BLOCK))
    partial = torch.zeros_like(full)
    partial[:, :, :blocks, rows // BLOCK :] = True
    unrouted = F.pad(~routed[..., :blocks], (0, padding))

    def mask_mod(b: Tensor, h: Tensor, row: Tensor, column: Tensor) -> Tensor:
        return unrouted[b, h, row // BLOCK, (column - rows).clamp_min(0)]

    return {
        "query": query,
        "key": key,
        "value": value,
        "block_mask": _block_mask((*_listed(partial), *_listed(full)), mask_mod),
        "score_mod": lambda score, b, h, row, column: score + gains[b, h, column],
    }


def _block_mask(lists: tuple[Tensor, Tensor, Tensor, Tensor], mask_mod: Any) -> Any:
    return BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=BLOCK, mask_mod=mask_mod, compute_q_blocks=False)


def _flex(**inputs: Any) -> Any:
    # The fastest found on an H100. Its defaults are for tiles of 128 queries, and take up to twice as long.
    stages = 2 if "score_mod" in inputs else 3
    options: Any = {"BLOCK_M": BLOCK, "BLOCK_N": BLOCK, "num_warps": 4, "num_stages": stages, "USE_TMA": True}
    return flex_attention(**inputs, kernel_options=options)


def _in_original_order(out: Tensor, inputs: Inputs) -> Tensor:
    inverse = inputs["layout"].q_inverse.long()[..., None]
    context = out[:, :, inverse.shape[2] : inputs["q"].shape[1]]
    return (
        torch.cat([out.take_along_dim(inverse, 2), context], 2).transpose(1, 2).roll(inputs["video_start"], 1)
    )


FLEX = Provider(
    _flex,
    functools.partial(_prepare_flex, True),
    "reordering, the summaries and the block mask are not timed",
    gpu_only=True,
    compile=True,
    finish=_in_original_order,
)
FLEX_ROUTE_ONLY = Provider(
    _flex,
    functools.partial(_prepare_flex, False),
    "likewise, and without the summaries",
    gpu_only=True,
    compile=True,
    floor=True,
)
