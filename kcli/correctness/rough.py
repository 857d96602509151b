"""The rule for all of a large result, of which only a part has a truth: stay near the whole yardstick."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from kcli.api import Wrong
from kcli.correctness.closeness import Bound, share

_BLOCK_ROWS = 16  # enough that a row whose terms cancel does not stand alone
_CHUNK_ENTRIES = 1 << 24
_SAFETY = 2  # the whole has more blocks than the part, and so a worse worst one
_MOST_ALLOWED = 0.25  # a block of zeros is off by 0.5


@dataclass(frozen=True)
class Distances:
    """A deviation from the yardstick, as norms of blocks of rows."""

    entries: int
    errors: Tensor
    sizes: Tensor
    allowed: float
    place: str
    """Names the result and its worst block."""

    @property
    def largest(self) -> float:
        return float(_relative(self.errors, self.sizes).max())

    @property
    def excess(self) -> float:
        return share(self.largest, self.allowed)

    @property
    def complaint(self) -> str:
        return f"{self.place} is {self.largest:.3g} off the reference, where {self.allowed:.3g} is allowed"

    def __add__(self, other: Self) -> Self:
        return replace(
            self if self.excess >= other.excess else other,
            entries=self.entries + other.entries,
            errors=torch.cat([self.errors, other.errors]),
            sizes=torch.cat([self.sizes, other.sizes]),
            allowed=max(self.allowed, other.allowed),
        )


def allowance(truth: Tensor, yardstick: Tensor, dtype: torch.dtype, bound: Bound) -> float:
    """From the yardstick's error in the part. Both the result and the yardstick are off the truth."""
    if not truth.is_floating_point() or truth.numel() == 0:
        return 0.0
    own = distances(
        "", "", yardstick.double().where(yardstick.isfinite() & truth.isfinite(), truth), truth, 0
    )
    rounding = torch.finfo(dtype).eps if dtype.itemsize == 1 else 0
    allowed = _SAFETY * (bound.yardsticks + 1) * own.largest + bound.floor(yardstick.dtype) + rounding
    return min(allowed, _MOST_ALLOWED)


def distances(name: str, piece: str, result: Tensor, yardstick: Tensor, allowed: float) -> Distances:
    """`piece` says where in the result these two lie. Non-finite values out of place raise `Wrong`."""
    if result.shape != yardstick.shape:
        raise Wrong(f"{name} in {piece} is {list(result.shape)}, but must be {list(yardstick.shape)}")
    shape = torch.atleast_2d(result).shape
    step = _BLOCK_ROWS * max(1, _CHUNK_ENTRIES // (_BLOCK_ROWS * shape[-1]))
    chunks = (tensor.reshape(-1, shape[-1]).split(step) for tensor in (result, yardstick))
    errors, sizes = torch.cat([_norms(*pair) for pair in zip(*chunks, strict=True)], dim=1).cpu()
    worst = _relative(errors, sizes).where(errors.isfinite(), math.inf).argmax()
    row = [int(index) for index in torch.unravel_index(worst * _BLOCK_ROWS, shape[:-1])]
    place = f"{name} in {piece}, from row {row},"
    if not errors.isfinite().all():
        raise Wrong(f"{place} has non-finite values out of place")
    return Distances(result.numel(), errors, sizes, allowed, place)


def _relative(errors: Tensor, sizes: Tensor) -> Tensor:
    return (errors / (sizes + sizes.mean())).nan_to_num(0, math.inf)


def _norms(result: Tensor, yardstick: Tensor) -> Tensor:
    """[2, blocks]: of the difference, and of the yardstick."""
    result, yardstick = result.double(), yardstick.double()
    # NaN or +inf in the yardstick may be its own overflow, so a finite result there is not judged.
    overflowed = result.isfinite() & ~yardstick.isfinite() & ~yardstick.isneginf()
    agree = (result == yardstick) | (result.isnan() & yardstick.isnan()) | overflowed
    rows = [(result - yardstick).masked_fill(agree, 0), yardstick.nan_to_num(0, 0, 0)]
    squares = torch.stack([values.square().sum(1) for values in rows])
    return pad(squares, (0, -len(result) % _BLOCK_ROWS)).view(2, -1, _BLOCK_ROWS).sum(2).sqrt()


def scan(name: str, result: Tensor, truth: Tensor) -> None:
    """Without a whole yardstick. −inf passes, since it is the log-sum-exp of nothing."""
    if not result.is_floating_point():
        return
    chunks = result.flatten().split(_CHUNK_ENTRIES)
    for kind, find in (("NaN", torch.isnan), ("+inf", torch.isposinf)):
        if not find(truth).any() and any(find(chunk.float()).any() for chunk in chunks):
            raise Wrong(f"{name} has {kind} outside the part that has a truth")
