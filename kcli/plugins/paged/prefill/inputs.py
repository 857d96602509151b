"""Drawing a prefill case's tensors."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from kcli.api import Inputs
from kcli.plugins.paged.decode.inputs import draw_tensors, take_from_cache, with_options
from kcli.plugins.paged.prefill.case import Case, sequences


def inputs(case: Case, device: torch.device) -> Inputs:
    queries, lengths = (tensor.to(device) for tensor in sequences(case))
    tensors = draw_tensors(case.as_decoding, lengths, queries)
    tensors["q"] = pad(tensors["q"], (0, 0, 0, 0, 0, case.padding), value=math.nan)
    tensors["cu_seqlens_q"] = pad(queries.cumsum(0), (1, 0)).int()
    page, slot = _places(case, tensors["block_tables"], queries, lengths)
    drawn = with_options(case.as_decoding, tensors)
    if case.write:
        for name in "kv":
            new = take_from_cache(
                drawn[f"{name}_cache"], page, slot, drawn[f"{name}_scale"], drawn["q"].dtype
            )
            drawn[name] = pad(new, (0, 0, 0, 0, 0, case.padding), value=math.nan)
        drawn["slots"] = pad(page.long() * case.page_size + slot, (0, case.padding), value=-1)
    return drawn | {"causal": case.causal}


def _places(case: Case, block_tables: Tensor, queries: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Each new token's page and slot."""
    sequence = torch.repeat_interleave(queries)
    position = torch.arange(len(sequence), device=queries.device) + (lengths - queries.cumsum(0))[sequence]
    return block_tables[sequence, position // case.page_size], position % case.page_size
