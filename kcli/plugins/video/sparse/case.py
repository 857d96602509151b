"""The case of sparse attention, and the parts in which a large one is checked."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any

import torch
from torch import Tensor

from kcli.api import Inputs, Part, Unsupported
from kcli.plugins.video.case import Video
from kcli.plugins.video.recording import read_recording

_CHECKED_QUERIES = 256
_WHOLE_CHECK_LOGITS = {"cuda": 1 << 26, "cpu": 1 << 22}
_COVER_LOGITS = {"cuda": 1 << 29, "cpu": 1 << 24}  # of one head at a time


@dataclass(frozen=True)
class Case(Video):
    density: Annotated[float, "The share of the blocks that a query block attends to exactly."] = 0.1
    max_error: Annotated[float, "Each head's relative error in the stage budget."] = 0.05

    def __post_init__(self) -> None:
        if not 0 < self.density <= 1:
            raise ValueError(f"--density is {self.density:g}, but must be above 0 and at most 1")
        if not 0 <= self.max_error < 1:
            raise ValueError(
                f"--max-error is {self.max_error:g}, but must be at least 0 and below 1: 5% is 0.05"
            )
        super().__post_init__()
        if self.qkv is not None and "v" not in read_recording(self.qkv).tensors:
            raise ValueError(f"--qkv {self.qkv!r} has no v")


def _is_large(q: Tensor) -> bool:
    return q.shape[1] ** 2 > _WHOLE_CHECK_LOGITS[q.device.type]


def part(case: Case, given: Inputs) -> Part | None:
    q = given["q"]
    if not _is_large(q):
        return None
    count = min(_CHECKED_QUERIES, q.shape[1])
    queries = torch.linspace(0, q.shape[1] - 1, count, dtype=torch.float64, device=q.device).round().long()
    step = max(count, _COVER_LOGITS[q.device.type] // q.shape[1])

    def piece(label: str, queries: Tensor) -> Part:
        return Part(label, given | {"queries": queries}, {"out": (slice(None), queries)})

    def cover() -> Iterator[Part]:
        for some in torch.arange(q.shape[1], device=q.device).split(step):
            yield piece(f"queries {some[0]} to {some[-1]}", some)

    return replace(piece(f"{count} queries of every head", queries), cover=cover)


def if_small(**inputs: Any) -> Inputs:
    if _is_large(inputs["q"]):
        raise Unsupported("it holds the logits of every query and key")
    return inputs
