"""A step of generation with multi-token attention, as a case of the whole layer with few queries."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

import torch

from kcli.api import DType, Inputs, require_at_least
from kcli.plugins.mta.layer import case as layer
from kcli.plugins.mta.layer.inputs import inputs as layer_inputs


@dataclass(frozen=True)
class Case:
    batch: Annotated[int, "Sequences."] = 1
    seq_len: Annotated[int, "L: the keys in a sequence, with the new one."] = 32768
    heads: Annotated[int, "Query heads."] = 16
    kv_heads: Annotated[int | None, "As many as query heads if left out."] = None
    head_dim: Annotated[int, "Size of a head."] = 96
    conv_size: Annotated[int | tuple[int, int], "One size, or queries x keys."] = (6, 11)
    convs: Annotated[bool, "Convolve the scores and the probabilities."] = True
    mixes: Annotated[bool, "Mix the heads of both."] = True
    dtype: Annotated[DType, "Of all tensors."] = "bf16"
    pattern: Annotated[layer.Pattern, "As in mta-attention."] = "flat"
    lengths: Annotated[Literal["equal", "random"], "random: up to L."] = "equal"

    def __post_init__(self) -> None:
        require_at_least(2, self, "seq_len")
        as_layer(self)


def as_layer(case: Case) -> layer.Case:
    names = "batch", "seq_len", "heads", "kv_heads", "head_dim", "conv_size", "dtype", "pattern"
    fields = {name: getattr(case, name) for name in names}
    fields |= {name: case.convs if name.endswith("conv") else case.mixes for name in layer.WEIGHTS}
    whole = layer.Case(**fields)
    return replace(whole, queries=min(whole.context + 1, case.seq_len))


def inputs(case: Case, device: torch.device) -> Inputs:
    """q holds the new query and those before it. Shorter sequences are padded on the left."""
    drawn = layer_inputs(as_layer(case), device)
    if case.lengths == "equal":
        return drawn
    padding = torch.randint(case.seq_len, (case.batch, 1))
    return drawn | {"doc_ids": torch.where(torch.arange(case.seq_len) < padding, -1, 0).to(device)}
