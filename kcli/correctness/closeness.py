"""The rule that says whether a result is close enough to the truth. docs/correctness.md gives its reasons."""

from typing import NamedTuple

import torch
from torch import Tensor

from kcli.api import Wrong

SCALE_TOLERANCE = 0.01


class Bound(NamedTuple):
    """Error may reach `yardsticks` times the yardstick's, plus `epsilons` · f times the truth's magnitude."""

    yardsticks: int
    epsilons: int
    fp32_epsilon: float

    def floor(self, dtype: torch.dtype) -> float:
        return self.epsilons * (self.fp32_epsilon if dtype == torch.float32 else torch.finfo(dtype).eps)


STRICT = Bound(yardsticks=2, epsilons=1, fp32_epsilon=2**-17)
PEER = Bound(yardsticks=4, epsilons=4, fp32_epsilon=2**-10)  # TF32 is PyTorch's default for convolutions


class Closeness(NamedTuple):
    max_error: float
    margin: float
    """The share of the tightest allowance that is left: 1 for an exact result, 0 at the limit."""


def compare(name: str, result: Tensor, truth: Tensor, yardstick: Tensor, bound: Bound) -> Closeness:
    """Raise `Wrong` unless `result` is within the bound. All three have one shape."""
    if not truth.is_floating_point():
        _require_none(result != truth, f"{name} differs from the reference", result, truth)
    if not truth.is_floating_point() or truth.numel() == 0:
        return Closeness(0.0, 1.0)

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
    yardstick_error = (yardstick.double() - truth).nan_to_num(0, 0, 0).abs()

    size, floor = error.abs(), bound.floor(yardstick.dtype)
    measures = {
        f"{kind} error": (
            reduce(size),
            bound.yardsticks * reduce(yardstick_error) + floor * reduce(exact.abs()),
        )
        for kind, reduce in (("maximum", _largest), ("mean", _mean))
    }
    if energy := float(exact.square().sum()):
        measures["scale error"] = abs(float((error * exact).sum())) / energy, SCALE_TOLERANCE
    for measure, (found, allowed) in measures.items():
        if not found <= allowed:
            where = _element(size, value, truth)
            raise Wrong(f"{name} has {measure} {found:.3g} where {allowed:.3g} is allowed; worst {where}")
    return Closeness(
        max_error, 1 - max(found / allowed if found else 0 for found, allowed in measures.values())
    )


def _largest(values: Tensor) -> float:
    return float(values.max())


def _mean(values: Tensor) -> float:
    return float(values.mean())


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
