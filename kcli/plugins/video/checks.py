"""Judging layouts and routes, which rounding may rightly change.

One token that crosses a cut changes the landmarks below it, and soon most tokens' blocks. So a layout is not
compared with the reference's. It tells which tokens each node had, and each node's cuts are checked on those.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from kcli.api import Inputs, Wrong
from kcli.plugins.video.batched import Cut, node_directions, node_groups, rows_of
from kcli.references.video import reblock as reference
from kcli.references.video.reblock import BLOCK, BlockLayout
from kcli.references.video.sparse import in_blocks, route_length

_SLACK = 2**-10  # of scores, which are differences of cosines, and of the longest row's norm
_ROUTE_SLACK = 2**-17
# Near a tie between landmarks, rounding picks another direction. A few tiny shakes of them find it too.
_SHAKES = [0.0, *(2.0 ** -(10 + attempt % 6) for attempt in range(36))]


def _require(holds: Tensor, complaint: str) -> None:
    if not holds.all():
        raise Wrong(f"{complaint}, first at {(~holds).nonzero()[0].tolist()}")


def check_permutation(name: str, perm: Tensor, q: Tensor, video_len: int) -> None:
    if perm.dtype != torch.int32 or perm.shape != (q.shape[0], q.shape[2], video_len):
        raise Wrong(f"{name} is {perm.dtype} {list(perm.shape)}, not int32 [batch, heads, {video_len}]")
    _require(
        perm.sort().values == torch.arange(video_len, device=perm.device), f"{name} is not a permutation"
    )


def check_layout(inputs: Inputs, outputs: Mapping[str, Tensor]) -> None:
    q, k, built = inputs["q"], inputs["k"], reference.SIDES_BUILT[inputs["layout_reuse"]]
    for side in ("query", "key"):
        name, inverse_name = f"{side[0]}_perm", f"{side[0]}_inverse"
        perm = outputs[name]
        check_permutation(name, perm, q, math.prod(inputs["grid"]))
        _require(outputs[inverse_name] == perm.argsort(), f"{inverse_name} is not the inverse of {name}")
        starts_block = torch.arange(1, perm.shape[2], device=perm.device) % BLOCK == 0
        _require((perm.diff() > 0) | starts_block, f"{name} does not ascend within a block")
        if side in built:
            options = inputs["grid"], side, inputs["m2_side"], inputs["moment"]
            _check_tree(name, perm.long(), reference.features(q.double(), k.double(), *options))
    if len(built) == 1:
        _require(outputs["q_perm"] == outputs["k_perm"], "the shared order differs between q and k")


def _check_tree(name: str, perm: Tensor, x: Tensor) -> None:
    """Comparisons are written so that NaN passes: a non-finite head may have any permutation."""
    blocks = perm.shape[2] // BLOCK
    blocked, tail = x.norm(dim=-1).gather(-1, perm).tensor_split([blocks * BLOCK], -1)
    _require(
        ~(tail < (1 - _SLACK) * blocked.amax(-1, keepdim=True)), f"{name}'s tail is not the longest rows"
    )
    for places, cuts in node_groups(blocks, perm.device):
        placed = perm[..., places]
        landmarks, weights = reference.landmarks_of(x[:, :, None], placed.sort().values)
        _require(
            _is_cut_rightly(reference.unit(rows_of(x, placed)), landmarks, weights, cuts),
            f"{name} misplaces tokens in a node of {places.shape[1] // BLOCK} blocks",
        )


def _is_cut_rightly(units: Tensor, landmarks: Tensor, weights: Tensor, cuts: list[Cut]) -> Tensor:
    generator = torch.Generator(units.device).manual_seed(0)
    doubted = torch.ones(units.shape[:3], dtype=torch.bool, device=units.device)
    for shake in _SHAKES:
        shaken = landmarks[doubted]
        shaken *= 1 + shake * torch.empty_like(shaken).normal_(generator=generator)
        scores = units[doubted] @ node_directions(shaken, weights[doubted], cuts)
        overlaps = [
            scores[:, start:middle, index].amax(1) - scores[:, middle:end, index].amin(1)
            for index, (start, middle, end) in enumerate(cuts)
        ]
        doubted[doubted.clone()] = (torch.stack(overlaps) > _SLACK).any(0)
        if not doubted.any():
            break
    return ~doubted


def check_route(route: Tensor, q: Tensor, k: Tensor, layout: BlockLayout, density: float) -> None:
    """Dense attention passes too, as the route of all blocks."""
    q_means = in_blocks(q.transpose(1, 2), layout.q_perm).mean(-2, dtype=torch.float64)
    k_means = in_blocks(k.transpose(1, 2), layout.k_perm).mean(-2, dtype=torch.float64)
    *rows, _ = q_means.shape
    blocks, length = rows[2], route_length(rows[2], density)
    if route.dtype != torch.int32 or list(route.shape) not in ([*rows, length], [*rows, blocks]):
        raise Wrong(f"route is {route.dtype} {list(route.shape)}, not int32 {[*rows, length]}")
    _require((route >= 0) & (route < blocks), "route names a block that does not exist")
    _require(route.diff() > 0, "route does not ascend")
    scores = q_means @ k_means.mT
    worst_taken = scores.gather(-1, route.long()).amin(-1)
    best_left = scores.scatter(-1, route.long(), -math.inf).amax(-1)
    slack = _ROUTE_SLACK * q_means.norm(dim=-1) * k_means.norm(dim=-1).amax(-1, keepdim=True)
    _require(~(best_left > worst_taken + slack), "route leaves out a better block")
