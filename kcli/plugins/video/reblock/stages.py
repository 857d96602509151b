"""The pieces of `reblock` that its two shortcuts touch, each beside what it saves."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kcli import references
from kcli.api import Inputs, Provider, Stage, Wrong
from kcli.kernels import landmark_direction_factors, landmark_single_direction_factor, reblock
from kcli.kernels.video.reblock.cut import invert
from kcli.kernels.video.reblock.function import order_tokens, side_metric
from kcli.kernels.video.reblock.metric import feature_norms
from kcli.plugins.video.case import Video, draw
from kcli.plugins.video.checks import check_layout
from kcli.references.video.reblock import BLOCK, SIDES_BUILT, BlockLayout, features

PERMUTATIONS = ("q_perm", "q_inverse", "k_perm", "k_inverse")
COPY = Provider(lambda k, **_: k.clone(), floor=True, note="reads and writes K")


def draw_queries_and_keys(case: Video, device: torch.device) -> Inputs:
    """From the video's first token on, since no earlier one counts."""
    given = draw(case, device, "qk")
    start = given.pop("video_start")
    return given | {name: given[name][:, start:] for name in "qk"}


def build_bytes(case: Video) -> int:
    """One read of each side that is ordered."""
    return len(SIDES_BUILT[case.layout_reuse]) * case.tensor_bytes


def _sample(grid: Sequence[int], device: torch.device) -> Tensor:
    return references.hilbert_midpoint_sample_indices(grid, math.prod(grid) // BLOCK, device)


def _factor_inputs(case: Video, device: torch.device) -> Inputs:
    given = draw_queries_and_keys(case, device)
    rows = {"query": given["q"][0].transpose(0, 1), "key": given["k"][0].transpose(0, 1)}
    side = SIDES_BUILT[case.layout_reuse][-1]
    return rows | {"indices": _sample(given["grid"], device), "feature_side": side, "moment": case.moment}


def _one_of_both(both: Callable[..., tuple[Tensor, Tensor]], feature_side: str, **inputs: Any) -> Tensor:
    return both(**inputs)[feature_side == "query"]


_FACTORS = Stage(
    inputs=_factor_inputs,
    reference=references.landmark_single_direction_factor,
    providers={
        "kcli": Provider(landmark_single_direction_factor, triton=True, note="the source's factor alone"),
        "kcli-both": Provider(
            functools.partial(_one_of_both, landmark_direction_factors), triton=True, variant=True
        ),
        "eager": references.landmark_single_direction_factor,
        "eager-both": functools.partial(_one_of_both, references.landmark_direction_factors),
    },
    # The tensors are held whole, though only a sample is read.
    bytes_moved=lambda case: case.tensor_bytes // BLOCK,
)


def _transform(m2_side: str, note: str) -> Stage[Video]:
    """The squared lengths of the keys' features, which is all that the build keeps of them."""

    def reference(q: Tensor, k: Tensor, grid: Sequence[int], moment: str, **_: str) -> Tensor:
        return features(q, k, grid, "key", m2_side, moment).square().sum(-1)

    def with_metric(q: Tensor, k: Tensor, grid: tuple[int, ...], moment: str, **_: str) -> Inputs:
        return {
            "x": k,
            "video_len": math.prod(grid),
            "metric": side_metric(q, k, grid, "key", m2_side, moment),
        }

    def with_factor(q: Tensor, k: Tensor, grid: Sequence[int], moment: str, **_: str) -> Inputs:
        query, key = q.transpose(1, 2), k.transpose(1, 2)[:, :, : math.prod(grid)]
        factors = references.landmark_direction_factors(
            query, key, _sample(grid, q.device), moment, m2_side=m2_side
        )
        return {"input": key, "other": factors[0].to(k.dtype)}

    return Stage(
        inputs=draw_queries_and_keys,
        reference=reference,
        providers={
            "kcli": Provider(feature_norms, with_metric, note, triton=True, finish=lambda norms, _: norms**2),
            "bmm": Provider(
                torch.matmul, with_factor, "the product alone, with its factor in K's dtype", floor=True
            ),
            "copy": COPY,
        },
        bytes_moved=lambda case: case.tensor_bytes,
    )


def without_shortcut(
    q: Tensor, k: Tensor, grid: tuple[int, ...], layout_reuse: str, m2_side: str, moment: str
) -> BlockLayout:
    """The same trees, after working out both sides' metrics."""
    metrics = {side: side_metric(q, k, grid, side, m2_side, moment) for side in ("query", "key")}
    orders = []
    for side in SIDES_BUILT[layout_reuse]:
        perm = order_tokens(k if side == "key" else q, math.prod(grid), metrics[side])
        invert(perm, inverse := torch.empty_like(perm))
        orders.append((perm, inverse))
    return BlockLayout(*orders[0], *orders[-1])


def _with_the_bits_of(other: Callable[..., Any], run: Callable[..., Any]) -> Provider:
    def finish(layout: BlockLayout, inputs: Inputs) -> BlockLayout:
        if not all(map(torch.equal, layout, other(**inputs))):
            raise Wrong("the layouts with and without the shortcut have different bits")
        return layout

    return Provider(
        run, triton=True, finish=finish, variant=True, note="equal bits with and without the shortcut"
    )


_SHORTCUT = Stage(
    inputs=draw_queries_and_keys,
    outputs=PERMUTATIONS,
    reference=references.reblock,
    invariants=check_layout,
    providers={
        "kcli": _with_the_bits_of(without_shortcut, reblock),
        "kcli-both": _with_the_bits_of(reblock, without_shortcut),
    },
    bytes_moved=build_bytes,
)

STAGES = {
    "factors": _FACTORS,
    "identity": _transform("none", "skips the product, and only takes the norms"),
    "transform": _transform("key", "keeps only the features' norms"),
    "shortcut": _SHORTCUT,
}
