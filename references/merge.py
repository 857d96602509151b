"""Combining attention over disjoint sets of keys: section 2.2 of arXiv 2501.01005."""

import math

import torch
from torch import Tensor

from kcli.references.fp8 import unscaled

E4M3_MAX = 448.0


def merge_states(outputs: Tensor, lses: Tensor, *, base2: bool = False) -> tuple[Tensor, Tensor]:
    """outputs [n, T, H, D] and lses [n, H, T] give out [T, H, D] and lse [H, T]."""
    log_base = math.log(2) if base2 else 1.0
    empty = lses.isinf()
    lses = lses.masked_fill(empty, -torch.inf) * log_base
    shares = lses.softmax(0).masked_fill(empty, 0)  # the softmax of nothing but −inf is NaN
    out = (_per_row(shares) * outputs.masked_fill(_per_row(empty), 0)).sum(0)  # 0 · NaN is NaN
    return out.to(outputs.dtype), lses.logsumexp(0) / log_base


def merge_pair(
    prefix_output: Tensor,
    prefix_lse: Tensor,
    suffix_output: Tensor,
    suffix_lse: Tensor,
    prefill_tokens_with_context: int | None = None,
    output_scale: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """What `merge_attn_states` writes, but for the last rounding of an fp8 output."""
    no_prefix, no_suffix = prefix_lse.isinf(), suffix_lse.isinf()
    first, second = (
        prefix_lse.masked_fill(no_prefix, -torch.inf),
        suffix_lse.masked_fill(no_suffix, -torch.inf),
    )
    # w₁ / (w₁ + w₂) is the sigmoid of l₁ − l₂.
    prefix = _per_row((first - second).sigmoid()) * prefix_output
    suffix = _per_row((second - first).sigmoid()) * suffix_output
    out = prefix.masked_fill(_per_row(no_prefix), 0) + suffix.masked_fill(_per_row(no_suffix), 0)
    lse = torch.logaddexp(first, second)
    if prefill_tokens_with_context is not None:
        copied = torch.arange(len(out), device=out.device) >= prefill_tokens_with_context
        out, lse = (
            torch.where(copied[:, None, None], suffix_output, out),
            torch.where(copied, suffix_lse, lse),
        )
    if output_scale is None:
        return out.to(dtype or prefix_output.dtype), lse
    return unscaled(out, output_scale).clamp(-E4M3_MAX, E4M3_MAX), lse


def merge_attn_states(
    output: Tensor,
    prefix_output: Tensor,
    prefix_lse: Tensor,
    suffix_output: Tensor,
    suffix_lse: Tensor,
    output_lse: Tensor | None = None,
    prefill_tokens_with_context: int | None = None,
    output_scale: Tensor | None = None,
) -> None:
    """vLLM's call. Outputs are [T, H, D], and LSEs [H, T]."""
    out, lse = merge_pair(
        prefix_output,
        prefix_lse,
        suffix_output,
        suffix_lse,
        prefill_tokens_with_context,
        output_scale,
        output.dtype,
    )
    output.copy_(out)
    if output_lse is not None:
        output_lse.copy_(lse)


def _per_row(values: Tensor) -> Tensor:
    """[..., H, T] as [..., T, H, 1]."""
    return values.mT[..., None]
