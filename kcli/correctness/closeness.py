"""The rule that says whether a result is close enough to the truth. See docs/toolkit/correctness.md."""

import math
import operator
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from kcli.api import Wrong

SCALE_TOLERANCE = 0.01
_MOST_DRAWS = 32
_ODDS = 1e5  # against a right result, for a failure to be final
_ENTRIES_PER_CHANCE = 256  # errors are far from independent within a row


class Bound(NamedTuple):
    """Error may reach `yardsticks` times the yardstick's, plus `epsilons` · f times the truth's magnitude."""

    yardsticks: int
    epsilons: int
    fp32_epsilon: float

    def floor(self, dtype: torch.dtype) -> float:
        return self.epsilons * (self.fp32_epsilon if dtype == torch.float32 else torch.finfo(dtype).eps)


STRICT = Bound(yardsticks=2, epsilons=1, fp32_epsilon=2**-17)
PEER = Bound(yardsticks=4, epsilons=4, fp32_epsilon=2**-10)  # TF32 is PyTorch's default for convolutions


class Deviation(Protocol):
    """How far one result is off. A sum pools draws."""

    @property
    def entries(self) -> int: ...

    @property
    def excess(self) -> float:
        """The error as a share of the tightest allowance. Above 1, it fails."""

    @property
    def complaint(self) -> str: ...

    def __add__(self, other: Self) -> Self: ...


def is_final(failing: Deviation, draws: int) -> bool:
    """Whether chance is ruled out. Of two alike errors in n entries, one is x times the other once in xⁿ."""
    chances = max(draws, failing.entries / _ENTRIES_PER_CHANCE)
    return draws >= _MOST_DRAWS or chances * math.log(failing.excess) >= math.log(_ODDS)


class _Sizes(NamedTuple):
    error: float
    yardstick_error: float
    truth: float


@dataclass(frozen=True)
class Errors:
    """A deviation from the truth."""

    entries: int
    largest: _Sizes
    total: _Sizes
    overlap: float
    """⟨error, truth⟩."""
    energy: float
    """⟨truth, truth⟩."""
    yardsticks: int
    floor: float
    max_error: float
    """Of the first draw, and with an fp8 result's own rounding."""
    complaint: str = ""

    @property
    def measures(self) -> dict[str, tuple[float, float]]:
        """Each as found, and as allowed."""
        mean = _Sizes(*(total / self.entries for total in self.total))
        measures = {
            f"{kind} error": (sizes.error, self.yardsticks * sizes.yardstick_error + self.floor * sizes.truth)
            for kind, sizes in (("maximum", self.largest), ("mean", mean))
        }
        if self.energy:
            measures["scale error"] = abs(self.overlap) / self.energy, SCALE_TOLERANCE
        return measures

    @property
    def excess(self) -> float:
        return max(share(*measure) for measure in self.measures.values())

    def __add__(self, other: Self) -> Self:
        return replace(
            self,
            entries=self.entries + other.entries,
            largest=_Sizes(*map(max, self.largest, other.largest)),
            total=_Sizes(*map(operator.add, self.total, other.total)),
            overlap=self.overlap + other.overlap,
            energy=self.energy + other.energy,
        )


def share(found: float, allowed: float) -> float:
    if math.isnan(found):  # errors so large that their sum overflows
        return math.inf
    return found / allowed if allowed else math.inf if found else 0.0


def measure(name: str, result: Tensor, truth: Tensor, yardstick: Tensor, bound: Bound) -> Errors:
    """All three have one shape. What no rounding explains raises `Wrong` at once."""
    if not truth.is_floating_point():
        _require_none(result != truth, f"{name} differs from the reference", result, truth)
    if not truth.is_floating_point() or truth.numel() == 0:
        return Errors(1, _Sizes(0, 0, 0), _Sizes(0, 0, 0), 0, 0, bound.yardsticks, 0, 0)

    value, truth = result.double(), truth.double()
    finite = truth.isfinite()
    same_kind = torch.where(finite, value.isfinite(), (value == truth) | (value.isnan() & truth.isnan()))
    _require_none(~same_kind, f"{name} has non-finite values out of place", value, truth)

    exact = truth.where(finite, 0)
    error = value.where(finite, 0) - exact
    max_error = float(error.abs().max())
    if result.dtype.itemsize == 1:
        error = error.sign() * (error.abs() - _half_spacing(exact, result.dtype)).clamp_min(0)
    # A yardstick that overflows must not buy an infinite allowance.
    sizes = error.abs(), (yardstick.double() - truth).nan_to_num(0, 0, 0).abs(), exact.abs()
    errors = Errors(
        entries=truth.numel(),
        largest=_Sizes(*(float(size.max()) for size in sizes)),
        total=_Sizes(*(float(size.sum()) for size in sizes)),
        overlap=float((error * exact).sum()),
        energy=float(exact.square().sum()),
        yardsticks=bound.yardsticks,
        floor=bound.floor(yardstick.dtype),
        max_error=max_error,
    )
    for kind, (found, allowed) in errors.measures.items():
        if share(found, allowed) > 1:
            worst = _element(sizes[0], value, truth)
            complaint = f"{name} has {kind} {found:.3g} where {allowed:.3g} is allowed; worst {worst}"
            return replace(errors, complaint=complaint)
    return errors


def _half_spacing(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The most that rounding each value to `dtype` can move it."""
    info = torch.finfo(dtype)
    return values.abs().clamp_min(info.smallest_normal).log2().floor().exp2() * info.eps / 2


def _require_none(bad: Tensor, complaint: str, result: Tensor, truth: Tensor) -> None:
    if count := int(bad.count_nonzero()):
        raise Wrong(f"{complaint} in {count} element(s); first {_element(bad.byte(), result, truth)}")


def _element(badness: Tensor, result: Tensor, truth: Tensor) -> str:
    index = tuple(int(i) for i in torch.unravel_index(badness.argmax(), badness.shape))
    return f"at {list(index)}: got {result[index].item():.6g}, truth {truth[index].item():.6g}"
