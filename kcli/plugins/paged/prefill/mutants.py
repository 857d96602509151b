"""Mistakes that prefill kernels make, for `verify --audit`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kcli.plugins.paged.decode.mutants import misreading, paged_mutants
from kcli.plugins.paged.prefill.calls import reference


def _mask_from_top_left(seq_lens: Tensor, **rest: Any) -> Any:
    queries = rest["cu_seqlens_q"].diff()
    return reference(seq_lens=torch.where(queries > 1, queries, seq_lens), **rest)


def _not_causal(**inputs: Any) -> Any:
    needs_mask = inputs["window_left"] is not None or inputs["alibi_slopes"] is not None
    return reference(**inputs | {"causal": needs_mask})


def _padding_not_cleared(**inputs: Any) -> Any:
    result = reference(**inputs)
    (result[0] if inputs["return_lse"] else result)[int(inputs["cu_seqlens_q"][-1]) :] = 1
    return result


def _splits_averaged(**inputs: Any) -> Any:
    """The first 512 keys' output counts as much as the others', whatever their weights."""
    if inputs["return_lse"]:  # a plain case must catch it
        return reference(**inputs)
    is_early = torch.arange(inputs["block_tables"].shape[1]) * inputs["k_cache"].shape[2] < 512
    tables = (
        inputs["block_tables"].masked_fill(side.to(inputs["q"].device), -1) for side in (~is_early, is_early)
    )
    early, late = (reference(**inputs | {"block_tables": table}) for table in tables)
    return torch.where(late == 0, early, (early + late) / 2)


MUTANTS: dict[str, Callable[..., Any]] = {
    **paged_mutants(reference),
    "mask from the top left": _mask_from_top_left,
    "later keys seen": _not_causal,
    "causal when told not to be": misreading(reference, "causal", lambda causal: True),
    "another sequence's table": misreading(reference, "block_tables", lambda table: table.roll(1, dims=0)),
    "last row of the batch left out": misreading(
        reference, "cu_seqlens_q", lambda starts: starts.clamp_max(starts[-1] - 1)
    ),
    "padding rows not cleared": _padding_not_cleared,
    "splits averaged": _splits_averaged,
    "written one slot late": misreading(reference, "slots", lambda slots: slots + 1),
}
