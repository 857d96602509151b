"""Mistakes that decoders make, for `verify --audit`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kcli.api import with_changed_input
from kcli.plugins.paged.decode.calls import reference

Reference = Callable[..., Any]


def dropping_key(position: int, reference: Reference = reference) -> Callable[..., Any]:
    def mutant(q: Tensor, k_cache: Tensor, v_cache: Tensor, block_tables: Tensor, **rest: Any) -> Any:
        # As pages of one token, so that the table can hide a single key.
        page_size = k_cache.shape[2]
        k_cache, v_cache = (cache.transpose(1, 2).flatten(0, 1)[:, :, None] for cache in (k_cache, v_cache))
        table = (block_tables[..., None] * page_size + block_tables.new_tensor(range(page_size))).flatten(1)
        table[:, position : position + 1] = -1
        return reference(q=q, k_cache=k_cache, v_cache=v_cache, block_tables=table, **rest)

    return mutant


def _lse_in_base_2(reference: Reference, **inputs: Any) -> Any:
    result = reference(**inputs)
    return (result[0], result[1] / math.log(2)) if inputs["return_lse"] else result


def misreading(reference: Reference, name: str, change: Callable[[Any], Any]) -> Callable[..., Any]:
    """In the cases that have this input."""
    changed = with_changed_input(reference, name, change)
    return lambda **inputs: (reference if inputs.get(name) is None else changed)(**inputs)


def queries_in_reverse(q: Tensor, **rest: Any) -> Any:
    if q.ndim == 3:
        return reference(q=q, **rest)
    out, lse = reference(q=q.flip(1), **rest | {"return_lse": True})
    out, lse = out.flip(1), lse.unflatten(1, q.shape[:2]).flip(2).flatten(1)
    return (out, lse) if rest["return_lse"] else out


def not_rescaled(**given: Any) -> Any:
    """The accumulator keeps its first 1024 keys' weights when a later key raises the maximum."""
    # A plain case must catch it, since every decoder takes those.
    if given["q"].ndim == 4 or given["return_lse"]:
        return reference(**given)
    out, lse = reference(**given | {"return_lse": True})
    first, first_lse = reference(
        **given | {"return_lse": True, "seq_lens": given["seq_lens"].clamp_max(1024)}
    )
    return out + first * (1 - (first_lse - lse).exp()).nan_to_num().T[..., None]


def _storing(reference: Reference, spoil: Callable[[Tensor, torch.finfo], Tensor]) -> Callable[..., Any]:
    """`spoil` gets the new values in the units of an fp8 cache."""

    def mutant(**inputs: Any) -> Any:
        if "v" in inputs and (scale := inputs["v_scale"]):
            inputs["v"] = spoil(inputs["v"] / scale, torch.finfo(inputs["v_cache"].dtype)) * scale
        return reference(**inputs)

    return mutant


def _truncated(values: Tensor, info: torch.finfo) -> Tensor:
    spacing = values.abs().clamp_min(info.smallest_normal).log2().floor().exp2() * info.eps
    return (values / spacing).trunc() * spacing


def _heads_rolled(cache: Tensor) -> Tensor:
    return cache[:, torch.arange(cache.shape[1]) - 1]  # CUDA's `roll` takes no fp8


def _bad_page_read(reference: Reference, block_tables: Tensor, k_cache: Tensor, **rest: Any) -> Any:
    return reference(block_tables=block_tables.clamp(0, len(k_cache) - 1), k_cache=k_cache, **rest)


def paged_mutants(reference: Reference) -> dict[str, Callable[..., Any]]:
    """Those that any paged attention can make."""
    changing = functools.partial(misreading, reference)
    return {
        "dropped last token": changing("seq_lens", lambda lengths: lengths - 1),
        "dropped first token": dropping_key(0, reference),
        "dropped key at a split's start": dropping_key(512, reference),
        "one token too many": changing("seq_lens", lambda lengths: lengths + 1),
        "plain mean of V": changing("q", lambda q: q * 0),
        "values of another KV head": changing("v_cache", _heads_rolled),
        "given scale ignored": changing("scale", lambda scale: None),
        "log-sum-exp in base 2": functools.partial(_lse_in_base_2, reference),
        "window one key short": changing("window_left", lambda window: window - 1),
        "soft cap ignored": changing("softcap", lambda cap: None),
        "slopes of another head": changing("alibi_slopes", lambda slopes: slopes.roll(1)),
        "sinks taken as base 2": changing("sinks", lambda sinks: sinks * math.log(2)),
        "K's scale ignored": changing("k_scale", lambda scale: None),
        "V's scale ignored": changing("v_scale", lambda scale: None),
        "K's scale as a power of two": changing("k_scale", lambda scale: 2.0 ** round(math.log2(scale))),
        "fp8 truncated": _storing(reference, _truncated),
        "fp8 not saturated": _storing(
            reference, lambda values, info: values.where(~(values.abs() > 1.2 * info.max), math.nan)
        ),
        "bad page read": functools.partial(_bad_page_read, reference),
        "new values of another KV head": changing("v", lambda v: v.roll(1, dims=-2)),
    }


MUTANTS: dict[str, Callable[..., Any]] = {
    **paged_mutants(reference),
    "new tokens at each other's positions": queries_in_reverse,
    "accumulator not rescaled": not_rescaled,
}
