"""A small plugin to test the toolkit with."""

from dataclasses import dataclass
from typing import Annotated

import torch

from kcli.api import DType, Plugin, in_each_dtype, itemsize, require_at_least, to_torch


@dataclass(frozen=True)
class Case:
    rows: Annotated[int, "Rows [of] x."] = 8
    width: int = 64
    dtype: DType = "fp32"

    def __post_init__(self):
        require_at_least(1, self, "rows", "width")


def inputs(case, device):
    return {"x": torch.randn(case.rows, case.width, dtype=to_torch(case.dtype), device=device)}


def reference(x):
    return x.tanh()


def plugin(providers=None, **changes):
    fields = {
        "case": Case,
        "inputs": inputs,
        "reference": reference,
        "providers": providers or {"ours": reference},
        "bytes_moved": lambda case: 2 * case.rows * case.width * itemsize(case.dtype),
        "verify_cases": in_each_dtype(Case()),
    }
    return Plugin(**fields | changes)
