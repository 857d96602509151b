"""The layer in PyTorch, as one would write it for speed."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from kcli.api import Inputs, Provider, Unsupported
from kcli.kernels.mta.layer.operands import Weights
from kcli.plugins.mta.slices import depthwise_sum_of_slices, require_few_slices
from kcli.references.mta.layer import documents_of, mix
from kcli.references.mta.scores import future_keys

Convolution = Callable[[Tensor, Tensor], Tensor]  # of a matrix that is already padded


def _conv2d(padded: Tensor, weight: Tensor) -> Tensor:
    return F.conv2d(padded, weight, groups=len(weight))


def _grouped_product(matrix: Tensor, vectors: Tensor) -> Tensor:
    """It does not copy a KV head for each of its query heads."""
    batch, heads, rows, inner = matrix.shape
    return (matrix.reshape(batch, vectors.shape[1], -1, inner) @ vectors).view(batch, heads, rows, -1)


def _attention(convolve: Convolution, fp32_scores: bool, last_row: bool) -> Callable[..., Tensor]:
    def convolved(matrix: Tensor, conv: Tensor) -> Tensor:
        above, beside = 0 if last_row else conv.shape[2] - 1, conv.shape[3] // 2
        return convolve(F.pad(matrix, (beside, beside, above, 0)), conv.to(matrix.dtype))

    def mixed(matrix: Tensor, weight: Tensor | None) -> Tensor:
        return matrix if weight is None else mix(matrix, weight.to(matrix.dtype))

    def causal(matrix: Tensor, fill: float = 0) -> Tensor:
        return matrix.masked_fill(future_keys(matrix), fill)

    def run(q: Tensor, k: Tensor, v: Tensor, **weights: Tensor | None) -> Tensor:
        q, k = (q.float(), k.float()) if fp32_scores else (q, k)
        scores = _grouped_product(q, k.mT) * q.shape[3] ** -0.5
        if weights["pre_conv"] is not None:
            scores = convolved(causal(scores), weights["pre_conv"])
        probs = causal(mixed(scores, weights["pre_mix"]), -torch.inf).softmax(3).to(v.dtype)
        if weights["post_conv"] is not None:
            probs = causal(convolved(probs, weights["post_conv"]))
        return _grouped_product(mixed(probs, weights["post_mix"]), v)

    return run


def _count_documents(doc_ids: Tensor | None = None, **inputs: Any) -> Inputs:
    if doc_ids is None:
        return inputs
    lengths = {end - start for _, start, end in documents_of(doc_ids)}
    if len(lengths) != 1 or (doc_ids < 0).any() or inputs["q"].shape[2] < doc_ids.shape[1]:
        raise Unsupported("it takes documents as a batch: all of one length, with every query and no padding")
    return inputs | {"documents": doc_ids.shape[1] // lengths.pop()}


def _on_documents(attention: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Equal documents become a batch, which skips all between them."""

    def run(q: Tensor, k: Tensor, v: Tensor, documents: int = 1, **weights: Any) -> Tensor:
        if documents == 1:
            return attention(q, k, v, **weights)
        q, k, v = (x.unflatten(2, (documents, -1)).transpose(1, 2).flatten(0, 1) for x in (q, k, v))
        out = torch.unflatten(attention(q, k, v, **weights), 0, (-1, documents))
        return out.transpose(1, 2).flatten(2, 3)

    return run


def _path(convolve: Convolution, *, fp32_scores: bool = False, last_row: bool, compile: bool) -> Provider:
    def prepare(**inputs: Any) -> Inputs:
        weights = Weights(*(inputs[name] for name in Weights._fields))
        convs = [conv for conv in (weights.pre_conv, weights.post_conv) if conv is not None]
        if last_row and inputs["q"].shape[2] <= weights.context:
            raise Unsupported("it needs a sequence that is longer than the convolutions' context")
        if convolve is depthwise_sum_of_slices:
            if not convs:
                raise Unsupported("it is for convolutions")
            require_few_slices(convs[0])
        return _count_documents(**inputs)

    note = "" if fp32_scores else "keeps its scores in the case's dtype, not in fp32"
    run = _on_documents(_attention(convolve, fp32_scores, last_row))
    return Provider(run, prepare, note=note, compile=compile)


def pytorch(*, last_row: bool, compile: bool) -> dict[str, Provider]:
    """Its paths. Rounded scores fail the check where they are large, and `fp32-scores` then gives a time.

    With `last_row`, each stage computes only the rows that the last one needs.
    """
    path = functools.partial(_path, last_row=last_row, compile=compile)
    paths = {"rounded-scores": path(_conv2d), "fp32-scores": path(_conv2d, fp32_scores=True)}
    return paths | {"slices": path(depthwise_sum_of_slices)} if compile else paths


def _ordinary_attention(q: Tensor, k: Tensor, v: Tensor, **_: Any) -> Tensor:
    # With a short q, `is_causal` would hide all but the first keys.
    return F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] == k.shape[2], enable_gqa=True)


SDPA = Provider(
    _on_documents(_ordinary_attention),
    _count_documents,
    floor=True,
    note="ordinary attention: no convolution or mix",
)
