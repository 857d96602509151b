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


_TINY = Case(1, 6, 4, 2, 8, (2, 3), dtype="fp16", pattern="planted")

VERIFY_CASES = [
    _TINY,
    replace(_TINY, pattern="offset"),
    replace(_TINY, dtype="fp32"),
    replace(_TINY, batch=2, seq_len=4, heads=2, pattern="flat", lengths="random"),
    replace(_TINY, batch=2, seq_len=300, heads=2, pattern="peaked", lengths="random"),  # split among CTAs
    replace(_TINY, seq_len=200, heads=16, kv_heads=4, head_dim=32, conv_size=(3, 5), dtype="bf16"),
    Case(2, 200, pattern="offset"),
    Case(3, 5000, pattern="planted", lengths="random"),
]

FULL_CASES = [
    replace(_TINY, convs=False),
    Case(pattern="planted"),
    Case(64, 9, lengths="random"),
    Case(2, 4100, 7, None, 64, (8, 13), mixes=False, dtype="fp16", pattern="peaked"),
    Case(2, 3000, 32, 8, 128, convs=False, lengths="random"),
    Case(1, 1500, 16, 4, 64, dtype="fp32", pattern="planted"),
]

BENCH_CASES = [Case(), Case(1, 4096), Case(16, 2048), Case(kv_heads=4)]
