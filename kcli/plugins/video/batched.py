"""The tree in batched PyTorch, written for speed: all heads, and all nodes of a size, at once."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kcli.references.video import reblock as reference
from kcli.references.video.reblock import BLOCK, BlockLayout


class Cut(NamedTuple):
    """Its stretch of a node's tokens, and where the right side starts."""

    start: int
    middle: int
    end: int


def _cuts(start: int, blocks: int, levels: int) -> Iterator[Cut]:
    """Each cut before those of its left side, and those before the right side's."""
    if levels:
        left = reference.left_blocks(blocks)
        yield Cut(start, start + BLOCK * left, start + BLOCK * blocks)
        yield from _cuts(start, left, levels - 1)
        yield from _cuts(start + BLOCK * left, blocks - left, levels - 1)


@functools.cache
def node_groups(blocks: int, device: torch.device) -> list[tuple[Tensor, list[Cut]]]:
    """For each size of node, largest first: the places [nodes, tokens] of their tokens, and a node's cuts."""
    groups, starts = [], {blocks: [0]}
    while (size := max(starts)) > 1:
        firsts, cuts = starts.pop(size), list(_cuts(0, size, reference.levels_of(size)))
        places = torch.tensor(firsts)[:, None] + torch.arange(size * BLOCK)
        groups.append((places.to(device), cuts))
        edges = sorted({edge for cut in cuts for edge in cut})
        for start, end in itertools.pairwise(edges):
            starts.setdefault((end - start) // BLOCK, []).extend(first + start for first in firsts)
    return groups


def node_directions(landmarks: Tensor, weights: Tensor, cuts: Sequence[Cut]) -> Tensor:
    """[..., D, cuts]."""
    inherited, directions = {cuts[0].start: weights}, []
    for start, middle, _ in cuts:
        direction, inherited[start], inherited[middle] = reference.cut_direction(
            landmarks, inherited[start], middle - start
        )
        directions.append(direction)
    return torch.cat(directions, -1)


def _tree_order(x: Tensor) -> Tensor:
    order, units = torch.cat(reference.root_and_tail(x), -1), reference.unit(x)
    for places, cuts in node_groups(x.shape[2] // BLOCK, x.device):
        ids = order[..., places]
        directions = node_directions(*reference.landmarks_of(x[:, :, None], ids), cuts)
        scores = rows_of(units, ids) @ directions
        sources = torch.arange(ids.shape[-1], device=x.device).expand_as(ids).clone()
        for index, (start, middle, end) in enumerate(cuts):
            own = sources[..., start:end]
            ranked = own.gather(-1, scores[..., index].gather(-1, own).argsort(stable=True))
            sources[..., start:middle] = ranked[..., : middle - start].sort().values
            sources[..., middle:end] = ranked[..., middle - start :].sort().values
        order[..., places] = ids.gather(-1, sources)
    return order


def rows_of(x: Tensor, ids: Tensor) -> Tensor:
    """[batch, heads, N, D] at ids [batch, heads, nodes, n]."""
    rows = x.gather(2, ids.flatten(2)[..., None].expand(-1, -1, -1, x.shape[3]))
    return rows.view(*ids.shape, x.shape[3])


def reblock(
    q: Tensor,
    k: Tensor,
    grid: Sequence[int],
    layout_reuse: str,
    m2_side: str,
    moment: str,
    video_start: int = 0,
) -> BlockLayout:
    q, k, sides = q[:, video_start:], k[:, video_start:], reference.SIDES_BUILT[layout_reuse]
    orders = [_tree_order(reference.features(q, k, grid, side, m2_side, moment)) for side in sides]
    return reference.layout_of(orders[0], orders[-1])
