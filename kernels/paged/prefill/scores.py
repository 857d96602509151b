"""From a tile's products to its scores in base 2: the scale, the soft cap, ALiBi and the mask."""

from typing import NamedTuple

import triton
import triton.language as tl

from kcli.kernels.common.fp8 import load_scale
from kcli.kernels.common.numerics import approximate_tanh, tanh
from kcli.kernels.common.softmax import LOG2_E
from kcli.kernels.paged.prefill.call import Call
from kcli.kernels.paged.prefill.item import Item, Queries


class Scoring(NamedTuple):
    """What some rows' scores depend on."""

    scale: tl.tensor  # a scalar, or [rows, 1]
    position: tl.tensor
    first_key: tl.tensor
    end_key: tl.tensor
    slopes: tl.tensor


@triton.jit
def scoring_of(call: Call, item: Item, queries: Queries, q_unit: tl.tensor, SIZES: tl.constexpr) -> Scoring:
    """`q_unit` is what q was divided by."""
    scale = call.factors.scale * q_unit
    if call.pointers.k_scale is not None:
        scale *= load_scale(call.pointers.k_scale)
    slopes = 0.0
    if call.pointers.slopes is not None:
        slopes_ptr = call.pointers.slopes + queries.head.to(tl.int64) * call.strides.slopes
        slopes = tl.load(slopes_ptr).to(tl.float32)[:, None] * LOG2_E
    position = queries.position[:, None]
    end_key = tl.minimum(item.end_key, position + 1) if SIZES.causal else item.end_key
    return Scoring(scale, position, item.first_key, end_key, slopes)


@triton.jit
def _last_factor(call: Call, scoring: Scoring) -> tl.tensor:
    return (scoring.scale if call.factors.softcap is None else call.factors.softcap) * LOG2_E


@triton.jit
def to_scores(
    products: tl.tensor,
    first_key: tl.tensor,
    columns: tl.tensor,
    call: Call,
    scoring: Scoring,
    SIZES: tl.constexpr,
) -> tl.tensor:
    """The tile's keys are `first_key + columns`. The result lacks its `deferred_scale`."""
    softcap = call.factors.softcap
    if softcap is not None:
        products *= scoring.scale / softcap
        products = approximate_tanh(products) if SIZES.approximates_tanh else tanh(products)
    if not SIZES.defers_scale:
        products *= _last_factor(call, scoring)
    if call.pointers.slopes is not None:
        products -= scoring.slopes * (
            (scoring.position - first_key).to(tl.float32) - tl.cast(columns, tl.float32)
        )
    return products


@triton.jit
def is_visible(first_key: tl.tensor, columns: tl.tensor, call: Call, scoring: Scoring) -> tl.tensor:
    visible = columns < scoring.end_key - first_key
    if call.window_left is not None:
        visible &= columns >= scoring.position - call.window_left - first_key
    if call.pointers.first_keys is not None:
        visible &= columns >= scoring.first_key - first_key
    return visible


@triton.jit
def deferred_scale(call: Call, scoring: Scoring, SIZES: tl.constexpr) -> tl.tensor:
    """What the softmax must still multiply the scores by."""
    return _last_factor(call, scoring) if SIZES.defers_scale else 1.0
