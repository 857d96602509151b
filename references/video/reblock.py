"""Spark-H3's reblocking: each head's tokens, reordered so that every 64 are alike in what attention sees.

The features only decide the grouping, so they are computed in at least fp32 whatever the inputs' dtype.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

BLOCK = 64
LANDMARKS = 32
MOST_CHILDREN = 16
SIDES_BUILT = {"independent": ("query", "key"), "q_from_k": ("key",), "k_from_q": ("query",)}


@dataclass(frozen=True, eq=False)
class BlockLayout:
    """int32 [batch, heads, N]: perm[position] = id, and inverse[id] = position. Id 0 starts the video."""

    q_perm: Tensor
    q_inverse: Tensor
    k_perm: Tensor
    k_inverse: Tensor
    video_start: int | None = None

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.q_perm, self.q_inverse, self.k_perm, self.k_inverse))


def layout_of(q_perm: Tensor, k_perm: Tensor) -> BlockLayout:
    return BlockLayout(q_perm.int(), q_perm.argsort().int(), k_perm.int(), k_perm.argsort().int())


def for_each_head(x: Tensor, heads: int) -> Tensor:
    """[batch, tokens, KV heads, D], repeated for the query heads that share each."""
    return x if x.shape[2] == heads else x.repeat_interleave(heads // x.shape[2], 2)


def unit(x: Tensor) -> Tensor:
    return torch.nn.functional.normalize(x, dim=-1, eps=1e-12)


def at_least_fp32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def hilbert_midpoint_sample_indices(
    grid: Sequence[int], count: int, device: torch.device | str | None = None
) -> Tensor:
    """The ids at the midpoints of `count` equal stretches of Skilling's Hilbert curve through the grid."""
    video_len, bits = math.prod(grid), max(1, (max(grid) - 1).bit_length())
    x = list(torch.unravel_index(torch.arange(video_len, device=device), tuple(grid)))
    for j in range(bits - 1, 0, -1):
        low = (1 << j) - 1
        for a in range(3):
            is_set = (x[a] >> j & 1).bool()
            exchanged = torch.where(is_set, 0, (x[0] ^ x[a]) & low)
            x[a] = x[a] ^ exchanged
            x[0] = x[0] ^ torch.where(is_set, low, exchanged)
    gray = rank = torch.zeros_like(x[0])
    for j in range(bits - 1, -1, -1):
        for a in range(3):
            gray = gray << 1 | x[a] >> j & 1
    for shift in range(3 * bits):
        rank = rank ^ gray >> shift
    return rank.argsort()[(2 * torch.arange(count, device=device) + 1) * video_len // (2 * count)]


def landmark_single_direction_factor(
    query: Tensor, key: Tensor, indices: Tensor, feature_side: str, moment: str = "raw", ridge: float = 1e-3
) -> Tensor:
    """From [..., tokens, D], the factor [..., D, D] of one side's features. It is made of the other side."""
    rows = at_least_fp32({"key": query, "query": key}[feature_side][..., indices, :])
    rows = unit(rows) if moment == "unit" else rows
    second_moment = rows.mT @ rows / len(indices)
    mean_square = second_moment.diagonal(dim1=-2, dim2=-1).mean(-1)[..., None, None]
    identity = torch.eye(rows.shape[-1]).to(rows)
    second_moment = torch.where(mean_square == 0, identity, second_moment + ridge * mean_square * identity)
    factor: Tensor
    factor, failed = torch.linalg.cholesky_ex(second_moment)
    return factor.masked_fill(failed[..., None, None] != 0, math.nan)


def landmark_direction_factors(
    query: Tensor,
    key: Tensor,
    indices: Tensor,
    moment: str = "raw",
    ridge: float = 1e-3,
    *,
    m2_side: str = "both",
) -> tuple[Tensor, Tensor]:
    """L_Q, which transforms the keys, and L_K, which transforms the queries."""

    def factor(side: str) -> Tensor:
        if m2_side in ("both", side):
            return landmark_single_direction_factor(query, key, indices, side, moment, ridge)
        return at_least_fp32(torch.eye(key.shape[-1]).to(key)).repeat(*key.shape[:-2], 1, 1)

    return factor("key"), factor("query")


def features(
    q: Tensor, k: Tensor, grid: Sequence[int], side: str, m2_side: str, moment: str, ridge: float = 1e-3
) -> Tensor:
    """X [batch, heads, N, D] of the video's queries or keys, from [batch, tokens, heads, D]."""
    video_len, query, key = math.prod(grid), q.transpose(1, 2), for_each_head(k, q.shape[2]).transpose(1, 2)
    rows = at_least_fp32({"key": key, "query": query}[side][:, :, :video_len])
    if m2_side not in ("both", side):
        return rows
    sample = hilbert_midpoint_sample_indices(grid, video_len // BLOCK, q.device)
    return rows @ landmark_single_direction_factor(query, key, sample, side, moment, ridge)


def left_blocks(blocks: int) -> int:
    return (blocks + 1) // 2


def levels_of(blocks: int) -> int:
    return min(blocks, MOST_CHILDREN).bit_length() - 1


def landmarks_of(x: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """A node's landmarks [..., 32, D] and their weights, which are equal since 32 divides 64."""
    weight = ids.shape[-1] // LANDMARKS
    middles = ids[..., weight // 2 :: weight]
    return x.take_along_dim(middles[..., None], -2), torch.full_like(middles, weight)


def cut_direction(landmarks: Tensor, weights: Tensor, left_tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """A cut's direction [..., D, 1], and the weights that its left and right sides inherit."""
    units, present = unit(landmarks), weights > 0
    is_pair = (present[..., None] & present[..., None, :]).triu(1)
    pair = (units @ units.mT).masked_fill(~is_pair, math.inf).flatten(-2).argmin(-1)[..., None, None]
    direction = units.take_along_dim(pair % LANDMARKS, -2) - units.take_along_dim(pair // LANDMARKS, -2)
    for _ in range(2):
        order = (units * direction).sum(-1).argsort(stable=True)
        in_order = weights.gather(-1, order)
        room = (left_tokens - in_order.cumsum(-1) + in_order).clamp_min(0)
        left = weights.scatter(-1, order, in_order.minimum(room))
        sums = unit(torch.stack([left, weights - left], -2).to(landmarks) @ landmarks)
        direction = sums[..., 1:, :] - sums[..., :1, :]
    return direction.mT, left, weights - left


def _node(x: Tensor, ids: Tensor) -> Tensor:
    blocks = ids.shape[-1] // BLOCK
    return ids if blocks == 1 else _cut(x, ids, *landmarks_of(x, ids), levels_of(blocks))


def _cut(x: Tensor, ids: Tensor, landmarks: Tensor, weights: Tensor, levels: int) -> Tensor:
    if levels == 0:
        return _node(x, ids)
    size = BLOCK * left_blocks(ids.shape[-1] // BLOCK)
    direction, left_weights, right_weights = cut_direction(landmarks, weights, size)
    scores = (unit(x.take_along_dim(ids[..., None], -2)) * direction.mT).sum(-1)
    ranked = ids.gather(-1, scores.argsort(stable=True))
    left = _cut(x, ranked[..., :size].sort().values, landmarks, left_weights, levels - 1)
    right = _cut(x, ranked[..., size:].sort().values, landmarks, right_weights, levels - 1)
    return torch.cat([left, right], -1)


def root_and_tail(x: Tensor) -> tuple[Tensor, Tensor]:
    """The ids that fill whole blocks, and the rest, which are the longest rows."""
    longest_first, tail = x.norm(dim=-1).argsort(descending=True, stable=True), x.shape[-2] % BLOCK
    return longest_first[..., tail:].sort().values, longest_first[..., :tail].sort().values


def tree_order(x: Tensor) -> Tensor:
    """The ids [..., N] of features [..., N, D], block by block."""
    root, tail = root_and_tail(x)
    return torch.cat([_node(x, root), tail], -1)


def reblock(
    q: Tensor,
    k: Tensor,
    grid: Sequence[int],
    *,
    layout_reuse: str = "independent",
    m2_side: str = "both",
    moment: str = "raw",
    ridge: float = 1e-3,
    video_start: int = 0,
    key_lens: Tensor | None = None,
) -> BlockLayout:
    q, k = q[:, video_start:], k[:, video_start:]
    orders = [
        tree_order(features(q, k, grid, side, m2_side, moment, ridge)) for side in SIDES_BUILT[layout_reuse]
    ]
    return replace(layout_of(orders[0], orders[-1]), video_start=video_start)
