"""Mistakes that merges make, for `verify --audit`."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from kcli.api import with_changed_input
from kcli.references.merge import merge_pair


def _lses_swapped(prefix_lse: Tensor, suffix_lse: Tensor, **rest: Any) -> Any:
    return merge_pair(prefix_lse=suffix_lse, suffix_lse=prefix_lse, **rest)


def _weights_in_base_2(prefix_lse: Tensor, suffix_lse: Tensor, **rest: Any) -> Any:
    out, lse = merge_pair(prefix_lse=prefix_lse * math.log(2), suffix_lse=suffix_lse * math.log(2), **rest)
    return out, lse / math.log(2)


def _maximum_not_subtracted(**inputs: Any) -> Any:
    out, lse = merge_pair(**inputs)
    return out, lse.float().exp().log()


def _nan_for_two_empty_sides(**inputs: Any) -> Any:
    out, lse = merge_pair(**inputs)
    return out.masked_fill(lse.isinf().T[..., None], math.nan), lse


def _not_saturated(output_scale: Tensor | None, **rest: Any) -> Any:
    out, lse = merge_pair(**rest)
    if output_scale is None:
        return out, lse
    return (out / output_scale).where((out / output_scale).abs() <= 464, math.nan), lse


def _empty_suffix_not_copied(prefill_tokens_with_context: int | None, prefix_lse: Tensor, **rest: Any) -> Any:
    """Past the cut-off, as if the prefix were only empty."""
    if prefill_tokens_with_context is not None:
        prefix_lse = prefix_lse.clone()
        prefix_lse[:, prefill_tokens_with_context:] = -math.inf
    return merge_pair(prefix_lse=prefix_lse, **rest)


MUTANTS: dict[str, Callable[..., Any]] = {
    "LSEs swapped": _lses_swapped,
    "weights in base 2": _weights_in_base_2,
    "maximum not subtracted": _maximum_not_subtracted,
    "+inf taken as large": with_changed_input(merge_pair, "prefix_lse", lambda lse: lse.clamp_max(1e30)),
    "empty side multiplied by 0": with_changed_input(
        merge_pair, "suffix_lse", lambda lse: lse.nan_to_num(posinf=-1e30, neginf=-1e30)
    ),
    "NaN for two empty sides": _nan_for_two_empty_sides,
    "LSE read as [T, H]": with_changed_input(
        merge_pair, "suffix_lse", lambda lse: lse.reshape(lse.shape[::-1]).T
    ),
    "cut-off a token late": with_changed_input(
        merge_pair, "prefill_tokens_with_context", lambda cut: None if cut is None else cut + 1
    ),
    "empty suffix not copied": _empty_suffix_not_copied,
    "scale multiplies": with_changed_input(
        merge_pair, "output_scale", lambda scale: None if scale is None else 1 / scale
    ),
    "fp8 not saturated": _not_saturated,
}
