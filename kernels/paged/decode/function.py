"""`paged_decode`: check the arguments and work out the launch once for a layout, then launch."""

import functools
import math
from collections.abc import Callable
from typing import Literal, overload

import torch
from torch import Tensor

from kcli.kernels.common.dependent_launch import early_launch
from kcli.kernels.common.fp8 import FP8_FORMATS
from kcli.kernels.paged.cache import (
    Scale,
    check_cache,
    check_heads,
    check_new_tokens,
    check_scale,
    split_scale,
    token_count,
    token_strides,
)
from kcli.kernels.paged.combine import workspace_floats
from kcli.kernels.paged.decode.config import plan_decode
from kcli.kernels.paged.decode.kernel import decode_kernel
from kcli.kernels.paged.scheduler import MAX_LENGTH
from kcli.kernels.runtime.arguments import (
    FLOAT_DTYPES,
    check_count,
    check_divisor,
    check_number,
    check_tensor,
    check_writable,
)
from kcli.kernels.runtime.device import has_fp8_cast, launch_guard
from kcli.kernels.runtime.launch import Launch, by_layout
from kcli.kernels.runtime.operation import operation


@overload
def paged_decode(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, seq_lens: Tensor, block_tables: Tensor, *,
    scale: float | None = None, window_left: int | None = None, softcap: float | None = None,
    alibi_slopes: Tensor | None = None, sinks: Tensor | None = None, k_scale: Scale = None,
    v_scale: Scale = None, return_lse: Literal[False] = False, out: Tensor | None = None,
) -> Tensor: ...  # fmt: skip
@overload
def paged_decode(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, seq_lens: Tensor, block_tables: Tensor, *,
    scale: float | None = None, window_left: int | None = None, softcap: float | None = None,
    alibi_slopes: Tensor | None = None, sinks: Tensor | None = None, k_scale: Scale = None,
    v_scale: Scale = None, return_lse: Literal[True], out: Tensor | None = None,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def paged_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    *,
    scale: float | None = None,
    window_left: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention of each sequence's new tokens over a paged KV cache. Every tensor may have any strides.

    Args:
        q: [B, H, D], or [B, T, H, D] for T new tokens, in fp16, bf16 or fp32. Query t sits at position
            p = length − T + t, and sees the keys j ≤ p.
        k_cache, v_cache: [pages, Hkv, S, D] in q's dtype or in fp8. Head h uses KV head h // (H / Hkv).
        seq_lens: [B], int32 or int64, counting the new tokens, which are already in the cache.
        block_tables: [B, width], int32 or int64. Token j is in page `block_tables[b, j // S]`, slot `j % S`.
            Tokens beyond the table, or on a page outside the cache, are invisible and never read.
        scale: multiplies q·k; 1/√D by default.
        window_left: a query sees only the keys j ≥ p − window_left.
        softcap: a score s becomes softcap · tanh(s / softcap).
        alibi_slopes: [H]. After the cap, a score loses its head's slope times p − j.
        sinks: [H]. One more score for each head, which has no value.
        k_scale, v_scale: a number or a one-element tensor, by which an fp8 cache is multiplied.
        return_lse: also return the log-sum-exp of the scores, fp32 [H, B·T], in natural log.
        out: like q, filled and returned.

    A query that sees nothing gives zeros, and −inf or its sink. There is no backward pass.
    """
    if not isinstance(q, Tensor) or not 3 <= q.ndim <= 4:
        check_new_tokens("q", q)
    if out is None:
        out = torch.empty_like(q, memory_format=torch.contiguous_format)
    lse = q.new_empty((q.shape[-2], q.shape[0] * token_count(q)), dtype=torch.float32) if return_lse else None
    k_factor, k_scale = split_scale("k_scale", k_scale)
    v_factor, v_scale = split_scale("v_scale", v_scale)
    decode_into(
        q, k_cache, v_cache, seq_lens, block_tables, out, lse, alibi_slopes, sinks, k_scale, v_scale,
        None if scale is None else float(scale),
        None if window_left is None else _check_window(window_left),
        None if softcap is None else check_number("softcap", softcap),
        k_factor, v_factor,
    )  # fmt: skip
    return out if lse is None else (out, lse)


def _check_window(window_left: int) -> int:
    if window_left == -1:  # FlashAttention's way of saying so
        raise ValueError("window_left is -1, but must be at least 0, or None for no window")
    return min(check_count("window_left", window_left), MAX_LENGTH.value - 1)


@operation("paged_decode", "out", "lse")
def decode_into(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_lens: Tensor,
    block_tables: Tensor,
    out: Tensor,
    lse: Tensor | None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    scale: float | None = None,
    window_left: int | None = None,
    softcap: float | None = None,
    k_factor: float | None = None,
    v_factor: float | None = None,
    chunked_keys: bool = False,
    fp32_out: bool = False,
) -> None:
    """`lse` is contiguous. A factor is a cache's scale given as a number."""
    tensors = q, k_cache, v_cache, seq_lens, block_tables, out, lse, alibi_slopes, sinks, k_scale, v_scale
    v_is_even = isinstance(v_cache, Tensor) and v_cache.data_ptr() % 2 == 0
    launch, new_workspace = _prepare(
        tensors, scale, window_left, softcap, k_factor, v_factor, chunked_keys, fp32_out, v_is_even
    )
    with launch_guard("q", q):
        launch(*tensors, new_workspace())


@by_layout
def _prepare(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, seq_lens: Tensor, block_tables: Tensor, out: Tensor,
    lse: Tensor | None, alibi_slopes: Tensor | None, sinks: Tensor | None, k_scale: Tensor | None,
    v_scale: Tensor | None, scale: float | None, window_left: int | None, softcap: float | None,
    k_factor: float | None, v_factor: float | None, chunked_keys: bool, fp32_out: bool, v_is_even: bool,
) -> tuple[Launch, Callable[[], Tensor | None]]:  # fmt: skip
    """The launch, and what allocates its workspace."""
    check_new_tokens("q", q)
    check_cache(q, k_cache, v_cache, seq_lens, block_tables, chunked_keys=chunked_keys)
    check_heads(q, v_cache)
    check_tensor("out", out, q.shape, (torch.float32 if fp32_out else q.dtype,), q.device)
    check_writable("out", out)
    check_scale("k_scale", k_factor, k_scale, v_cache)
    check_scale("v_scale", v_factor, v_scale, v_cache)
    batch, (heads, head_dim), tokens = q.shape[0], q.shape[-2:], token_count(q)
    for name, given in (("alibi_slopes", alibi_slopes), ("sinks", sinks)):
        if given is not None:
            check_tensor(name, given, (heads,), FLOAT_DTYPES, q.device)
    if softcap is not None:
        check_divisor("softcap", softcap, ", or None for no cap")
    scale = head_dim**-0.5 if scale is None else check_number("scale", scale)
    scale = check_number("scale · k_scale", scale * (k_factor or 1))

    pages, _, page_size, _ = v_cache.shape
    sizes, grid, stages, registers = plan_decode(q, v_cache)
    k_strides, (v_page, v_head, v_slot, v_channel) = k_cache.stride(), v_cache.stride()
    in_pairs = v_is_even and v_channel == 1 and not any(n % 2 for n in (v_page, v_head, v_slot, head_dim))
    v_width = 2 if v_cache.itemsize == 1 and in_pairs and sizes.dim >= 32 else 1
    launch = Launch(
        decode_kernel, grid,
        scale=scale, v_scale=v_factor or 1.0,
        softcap=softcap, window_left=window_left, batch=batch, tokens=tokens, pages=pages,
        capacity=min(block_tables.shape[1] * page_size, MAX_LENGTH.value),
        q_strides=token_strides(q), out_strides=token_strides(out),
        stride_k_head=k_strides[1], stride_v_head=v_head, stride_lens=seq_lens.stride(0),
        stride_table_batch=block_tables.stride(0), stride_table_page=block_tables.stride(1),
        stride_slopes=None if alibi_slopes is None else alibi_slopes.stride(0),
        stride_sinks=None if sinks is None else sinks.stride(0),
        K_STRIDES=(k_strides[0], *k_strides[-2:], k_strides[2] if chunked_keys else 0),
        V_STRIDES=(v_page // v_width, v_slot // v_width, v_channel), V_WIDTH=v_width,
        K_CHUNK=k_cache.shape[-1] if chunked_keys else sizes.dim, SEVERAL_TOKENS=tokens > 1,
        FP8=FP8_FORMATS.get(v_cache.dtype), HAS_FP8_CAST=has_fp8_cast(q.device), SIZES=sizes,
        num_warps=sizes.threads // 32, num_stages=stages, maxnreg=registers, **early_launch(q.device),
    )  # fmt: skip
    if grid[1] == 1:
        return launch, lambda: None
    floats = workspace_floats(math.prod(grid), sizes.state_rows, sizes.dim)
    return launch, functools.partial(torch.empty, floats, dtype=torch.float32, device=q.device)
