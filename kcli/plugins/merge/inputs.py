"""Drawing attention states."""

import math

import torch
from torch import Tensor

from kcli.api import Inputs, to_torch
from kcli.plugins.common import all_sliced
from kcli.plugins.merge.case import Case, State

_FP8_SCALE = 0.005  # the largest few in a hundred values saturate


def draw_states(count: int, case: State, device: torch.device) -> tuple[Tensor, Tensor]:
    """Outputs [count, T, H, D] and LSEs [count, H, T]."""
    outputs = torch.randn(
        count, case.tokens, case.heads, case.head_dim, dtype=to_torch(case.dtype), device=device
    )
    lses = torch.randn(count, case.heads, case.tokens, device=device)
    if case.pattern == "peaked":
        lses = 8 * lses + 200 * torch.randn_like(lses[0])  # beyond where fp32's exp overflows
    if case.empty == "tenth" and count > 1:
        chosen = torch.randint_like(lses[0], max(count, 10))
        lses[chosen == torch.arange(count, device=device)[:, None, None]] = math.inf
    if case.empty == "garbage":
        empty = (torch.rand_like(lses) < 0.25) | (torch.rand_like(lses[0]) < 0.05)
        lses = lses.where(~empty, torch.full_like(lses, math.inf).copysign(torch.randn_like(lses)))
        outputs[empty.mT] = math.nan
    return outputs, lses


def laid_out(tensors: dict[str, Tensor], layout: str) -> dict[str, Tensor]:
    """Unless the layout is plain, neighbours among the tensors differ in their strides."""
    if layout == "transposed":
        return {
            name: tensor.transpose(0, 1).contiguous().transpose(0, 1) if position % 3 == 0 else tensor
            for position, (name, tensor) in enumerate(tensors.items())
        }
    if layout == "sliced":
        return all_sliced(tensors)
    return tensors


def inputs(case: Case, device: torch.device) -> Inputs:
    outputs, lses = draw_states(2, case, device)
    tensors = {
        "prefix_output": outputs[0].clone(),
        "prefix_lse": lses[0].clone(),
        "suffix_output": outputs[1].clone(),
        "suffix_lse": lses[1].clone(),
        "output": torch.zeros_like(outputs[0], dtype=to_torch("e4m3" if case.fp8 else case.dtype)),
        "output_lse": torch.zeros_like(lses[0]),
    }
    tensors = laid_out(tensors, case.layout)
    if case.in_place:
        tensors |= {"output": tensors["prefix_output"], "output_lse": tensors["prefix_lse"]}
    scale = torch.tensor([_FP8_SCALE], device=device) if case.fp8 else None
    return tensors | {"prefill_tokens_with_context": case.prefix_tokens, "output_scale": scale}
