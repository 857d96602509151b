"""Drawing a case's tensors, and cutting a large case down to what is checked."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kcli.api import Inputs, Part, slice_of_wider, to_torch
from kcli.plugins.common import GRAIN
from kcli.plugins.mta.layer.case import WEIGHTS, Case
from kcli.references import mta_attention

_WHOLE_CHECK_ELEMENTS = {"cuda": 1 << 27, "cpu": 1 << 22}
_LEAST_CHECKED_ROWS = 16
# Rounding such scores to 16 bits is far outside the rule. In fp32 they would only blur the yardstick.
_OFFSETS = {"fp16": 256, "bf16": 256, "fp32": 2}


def inputs(case: Case, device: torch.device) -> Inputs:
    q, k, v = (
        torch.randn(case.batch, heads, length, case.head_dim, dtype=to_torch(case.dtype), device=device)
        for heads, length in ((case.heads, case.rows), *2 * [(case.key_heads, case.seq_len)])
    )
    if case.pattern == "peaked":
        q *= 4
    elif case.pattern == "planted":
        q[..., 0] = 2 * case.head_dim**0.25
        for keys in (slice(0, None, GRAIN), slice(GRAIN - 1, None, GRAIN), -1):
            k[:, :, keys, 0] = 2 * case.head_dim**0.25
    elif case.pattern == "offset":
        q[..., 0], k[..., 0] = _OFFSETS[case.dtype] * case.head_dim**0.5, 1
    tensors = {"q": q, "k": k, "v": v}
    doc_ids = None if case.doc_len is None else _doc_ids(case, case.doc_len).to(device)
    if doc_ids is not None:
        for tensor in tensors.values():
            tensor.masked_fill_(doc_ids[:, None, -tensor.shape[2] :, None] < 0, torch.nan)
    if case.layout == "projected":
        tensors = {name: x.transpose(1, 2).contiguous().transpose(1, 2) for name, x in tensors.items()}
    elif case.layout == "sliced":
        tensors = {name: slice_of_wider(x, 1) for name, x in tensors.items()}
    weights = {name: _weight(name, case).to(q) if getattr(case, name) else None for name in WEIGHTS}
    return tensors | weights | ({} if doc_ids is None else {"doc_ids": doc_ids})


def _doc_ids(case: Case, doc_len: int) -> Tensor:
    if not case.ragged:
        return (torch.arange(case.seq_len) // doc_len).repeat(case.batch, 1)
    runs = (torch.rand(case.batch, case.seq_len) < 1 / doc_len).cumsum(1)
    # Ids recur, and every fourth run is padding. The last is not, so that a short q sees something.
    return (runs[:, -1:] - runs + 2) % 4 - 1


def _weight(name: str, case: Case) -> Tensor:
    """The identity that training starts from, plus noise of half its norm, so that every entry counts."""
    if name.endswith("mix"):
        weight = torch.eye(case.heads)
    else:
        weight = torch.zeros(case.heads, 1, *case.kernel)
        weight[:, 0, -1, case.kernel[1] // 2] = 1
    noise = torch.randn_like(weight) * 0.5 / math.sqrt(weight[0].numel())
    if name == "pre_conv" and case.pattern == "offset":
        # Or the keys at a row's ends, which lose taps, would take all or nothing.
        noise /= _OFFSETS[case.dtype]
    return weight + noise


def part(case: Case, given: Inputs) -> Part | None:
    """The last sequence's last rows, which are the longest and lie at the highest addresses."""
    rows = _WHOLE_CHECK_ELEMENTS[given["q"].device.type] // (case.heads * case.seq_len)
    if rows >= case.batch * case.rows:
        return None
    rows = min(max(rows, _LEAST_CHECKED_ROWS), case.rows)

    def cover() -> Iterator[Part]:
        for sequence, first in itertools.product(range(case.batch), range(0, case.rows, rows)):
            yield _piece(case, given, sequence, first, min(first + rows, case.rows))

    last = _piece(case, given, case.batch - 1, case.rows - rows, case.rows)
    return dataclasses.replace(last, label=f"the last sequence's last {rows} rows", cover=cover)


def _piece(case: Case, given: Inputs, sequence: int, first: int, end: int) -> Part:
    """These queries' outputs. They depend on no later key, and on `context` earlier queries."""
    one = slice(sequence, sequence + 1), slice(None)
    keys = (*one, slice(case.seq_len - case.rows + end))
    queries = (*one, slice(max(0, first - case.context), end))
    index: dict[str, tuple[slice, ...]] = {"q": queries, "k": keys, "v": keys}
    if case.doc_len is not None:
        index["doc_ids"] = keys[0], keys[2]

    def last_rows(**inputs: Any) -> Tensor:
        return mta_attention(**inputs)[:, :, first - end :]

    piece = given | {name: given[name][where] for name, where in index.items()}
    return Part(
        f"sequence {sequence}, rows {first} to {end - 1}",
        piece,
        index | {"out": (*one, slice(first, end))},
        last_rows,
    )
