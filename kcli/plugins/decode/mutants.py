"""Mistakes that decoders make, for `verify --audit`."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from kcli.api import with_changed_input
from kcli.references import paged_decode


def dropping_key(position: int) -> Callable[..., Any]:
    def mutant(q: Tensor, k_cache: Tensor, v_cache: Tensor, block_tables: Tensor, **rest: Any) -> Any:
        # As pages of one token, so that the table can hide a single key.
        page_size = k_cache.shape[2]
        k_cache, v_cache = (cache.transpose(1, 2).flatten(0, 1)[:, :, None] for cache in (k_cache, v_cache))
        table = (block_tables[..., None] * page_size + block_tables.new_tensor(range(page_size))).flatten(1)
        table[:, position : position + 1] = -1
        return paged_decode(q, k_cache, v_cache, block_tables=table, **rest)

    return mutant


def _lse_in_base_2(**inputs: Any) -> Any:
    result = paged_decode(**inputs)
    return (result[0], result[1] / math.log(2)) if inputs["return_lse"] else result


MUTANTS = {
    "dropped last token": with_changed_input(paged_decode, "seq_lens", lambda lengths: lengths - 1),
    "dropped first token": dropping_key(0),
    "dropped key at a split's start": dropping_key(512),
    "one token too many": with_changed_input(paged_decode, "seq_lens", lambda lengths: lengths + 1),
    "plain mean of V": with_changed_input(paged_decode, "q", lambda q: q * 0),
    "values of another KV head": with_changed_input(
        paged_decode, "v_cache", lambda cache: cache.roll(1, dims=1)
    ),
    "given scale ignored": with_changed_input(paged_decode, "scale", lambda scale: None),
    "log-sum-exp in base 2": _lse_in_base_2,
}
