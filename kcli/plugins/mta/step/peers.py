"""A step in PyTorch, which computes only the rows that the last one needs."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from kcli.api import Inputs, Provider, Unsupported
from kcli.references.mta.layer import mix
from kcli.references.mta.scores import future_keys

Convolution = Callable[[Tensor, Tensor], Tensor]


def _conv2d(matrix: Tensor, weight: Tensor) -> Tensor:
    return F.conv2d(matrix, weight, padding=(0, weight.shape[3] // 2), groups=len(weight))


def _sum_of_slices(matrix: Tensor, weight: Tensor) -> Tensor:
    """Inductor fuses this into one kernel."""
    _, _, kernel_rows, kernel_cols = weight.shape
    rows, cols = matrix.shape[2] - kernel_rows + 1, matrix.shape[3]
    padded, taps = F.pad(matrix, 2 * [kernel_cols // 2]).float(), weight.float()
    terms = (
        taps[:, :, row, col, None] * padded[:, :, row : row + rows, col : col + cols]
        for row, col in itertools.product(range(kernel_rows), range(kernel_cols))
    )
    return functools.reduce(torch.add, terms).to(matrix.dtype)


def _by_kv_head(product: Tensor, vectors: Tensor) -> Tensor:
    """product · vectors, without copying a KV head for each of its query heads."""
    batch, heads, rows, inner = product.shape
    return (product.reshape(batch, vectors.shape[1], -1, inner) @ vectors).view(batch, heads, rows, -1)


def _provider(convolve: Convolution, fp32_scores: bool, compile: bool) -> Provider:
    def stage(matrix: Tensor, conv: Tensor | None, mixing: Tensor | None) -> Tensor:
        if conv is not None:
            matrix = convolve(matrix.masked_fill(future_keys(matrix), 0), conv.to(matrix.dtype))
        return matrix if mixing is None else mix(matrix, mixing.to(matrix.dtype))

    def run(q: Tensor, k: Tensor, v: Tensor, **weights: Tensor | None) -> Tensor:
        q, k = (q.float(), k.float()) if fp32_scores else (q, k)
        logits = stage(_by_kv_head(q, k.mT) * q.shape[3] ** -0.5, weights["pre_conv"], weights["pre_mix"])
        probs = logits.masked_fill(future_keys(logits), -torch.inf).softmax(3).to(v.dtype)
        return _by_kv_head(stage(probs, weights["post_conv"], weights["post_mix"]), v)

    note = "" if fp32_scores else "keeps its scores in the case's dtype, not in fp32"
    return Provider(run, _check_lengths, note=note, compile=compile)


def _check_lengths(**inputs: Any) -> Inputs:
    conv = inputs["pre_conv"]
    if "doc_ids" in inputs or (conv is not None and inputs["q"].shape[2] < 2 * conv.shape[2] - 1):
        raise Unsupported("it takes sequences of one length, which must exceed the convolutions' context")
    return inputs


# Where rounded scores fail the check, the last path still gives a time to race.
EAGER = {"conv2d": _provider(_conv2d, False, False), "fp32-scores": _provider(_conv2d, True, False)}
COMPILED = {
    "conv2d": _provider(_conv2d, False, True),
    "slices": _provider(_sum_of_slices, False, True),
    "fp32-scores": _provider(_sum_of_slices, True, True),
}
