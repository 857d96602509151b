"""Drawing a multi-token attention case's tensors, and cutting a large case down to what is checked."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from kcli.api import Inputs, Part, to_torch
from kcli.plugins.common import GRAIN
from kcli.plugins.mta.scores.case import Case
from kcli.references.mta.scores import future_keys, multi_token_attention, sparsemax_margins

_CHECKED_ROWS = 128
_TIE = 1e-5
_SORTED_ELEMENTS = 1 << 24
_WHOLE_CHECK_ELEMENTS = {"cuda": 1 << 27, "cpu": 1 << 22}


def inputs(case: Case, device: torch.device) -> Inputs:
    dtype, length = to_torch(case.dtype), case.seq_len
    scores = torch.randn(case.batch, case.channels, length, length, dtype=dtype, device=device)
    if case.pattern == "peaked":
        scores *= 4
    elif case.pattern == "planted":
        scores[..., GRAIN - 1 :: GRAIN] += 4
        scores[..., ::GRAIN] += 4
        scores.diagonal(dim1=2, dim2=3)[..., 1:] += 4
    elif case.pattern == "masked":
        scores.masked_fill_(torch.rand_like(scores) < 0.2, -math.inf)
        scores[:, :, length // 2] = -math.inf
        scores.masked_fill_(future_keys(scores), math.nan)
    if case.sparse:
        _break_ties_(scores)
    if case.layout == "transposed":
        scores = scores.mT.contiguous().mT
    elif case.layout == "sliced":
        scores = pad(scores, (1, 2, 1, 0), value=math.nan)[..., 1:, 1:-2]

    weight = torch.empty(case.filters, case.channels // case.groups, *case.kernel, dtype=dtype, device=device)
    weight.uniform_(-1, 1).mul_(weight[0].numel() ** -0.5)
    # Probabilities are about 1/L. A bias of order 1 would round them away, and hide any error in them.
    bias = torch.randn(case.filters, dtype=dtype, device=device) / length if case.bias else None
    options = {"padding": case.pads, "groups": case.groups, "causal_conv": case.causal_conv}
    # Left out at their defaults, so that a provider which lacks them still runs the other cases.
    rare = {name: getattr(case, name) for name in ("stride", "dilation", "sparse")}
    rare = {name: value for name, value in rare.items() if value != getattr(Case, name)}
    return {"scores": scores, "weight": weight, "bias": bias} | options | rare


def _break_ties_(scores: Tensor) -> None:
    """Lower the scores on sparsemax's threshold, where rounding decides whether they get a gradient."""
    length = scores.shape[-1]
    step = max(1, _SORTED_ELEMENTS * length // scores.numel())
    for first in range(0, length, step):
        rows = scores[..., first : first + step, : first + step]
        rows.sub_((sparsemax_margins(rows).abs() < _TIE).to(rows.dtype))


def incoming(case: Case, gradient: Tensor) -> Tensor:
    return gradient.masked_fill(future_keys(gradient), math.nan) if case.pattern == "masked" else gradient


def part(case: Case, given: Inputs) -> Part | None:
    """The last sequence's last rows, which are the longest and lie at the highest addresses."""
    limit = _WHOLE_CHECK_ELEMENTS[given["scores"].device.type]
    step = limit // (max(case.channels, case.filters) * case.seq_len * case.strides[0])
    if case.batch * max(case.channels, case.filters) * case.seq_len**2 <= limit:
        return None

    def cover() -> Iterator[Part]:
        rows = max(step, _CHECKED_ROWS)
        for sequence, first in itertools.product(range(case.batch), range(0, case.out_len, rows)):
            yield _piece(case, given, sequence, first, min(first + rows, case.out_len))

    rows = min(_CHECKED_ROWS, case.out_len)
    last = _piece(case, given, case.batch - 1, case.out_len - rows, case.out_len)
    return dataclasses.replace(last, label=f"the last sequence's last {rows} rows", cover=cover)


def _piece(case: Case, given: Inputs, sequence: int, first: int, end: int) -> Part:
    """These rows of the output, from the corner of the scores that ends soon after them."""
    # Whole strides go, and so few that no row of the piece mistakes a cut for an edge of the matrix.
    stride, reach = case.strides[0], max(*case.spans, *case.pads)
    top = max(0, min(first * stride - reach, case.seq_len - 1)) // stride * stride
    dropped = max(0, case.seq_len - end * stride - 2 * reach) // stride if len(set(case.strides)) == 1 else 0
    side, out_side = case.seq_len - dropped * stride, case.out_len - dropped
    one = slice(sequence, sequence + 1), slice(None)
    source = (*one, slice(top, side), slice(side))

    def rows(**inputs: Any) -> Tensor:
        out = multi_token_attention(**inputs)
        return pad(out[:, :, first - out_side :][:, :, : end - first], (0, dropped))

    index = {"out": (*one, slice(first, end)), "scores": source}
    return Part(
        f"sequence {sequence}, rows {first} to {end - 1}",
        given | {"scores": given["scores"][source]},
        index,
        rows,
    )
