"""The search for each head's order and least density, without a wait for the GPU.

A small sample tries each order at densities far apart, which gives a guess. A larger one then tries the
better order at densities around that guess. What is chosen was measured, and not interpolated.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from kcli.kernels.runtime.device import upload
from kcli.kernels.video.budget.priority import block_priorities
from kcli.kernels.video.budget.probe import probe
from kcli.kernels.video.layout import Video, block_d
from kcli.kernels.video.sparse.pack import SPREAD_QUERIES, Packed, Spread, new_packed, new_spread, pack

_MEAN_QUERIES, _COARSE_QUERIES, _FINE_QUERIES = 1024, 256, 512
_COARSE_DENSITIES = torch.tensor(
    [1 / 128, 1 / 64, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 0.84], dtype=torch.float32, device="cpu"
)
_FINE_FACTORS = torch.tensor([0.8, 0.9, 0.98, 1.05, 1.12, 1.22, 1.6, 3.5], dtype=torch.float32, device="cpu")
_DENSEST = 0.98  # the summaries cost 1/64
_STANDARD_ERRORS = 2  # a few queries can hold most of the error, and the margin then grows
_RANKED_PRIORITIES = 4096


class Order(NamedTuple):
    """Each is [batch, heads, N]."""

    q_perm: Tensor
    k_perm: Tensor


class Plan(NamedTuple):
    q_perm: Tensor
    packed: Packed
    priorities: Tensor
    thresholds: Tensor
    """[batch, heads], like the next two; −inf for a dense head."""
    is_tiled: Tensor
    errors: Tensor


class _Candidate(NamedTuple):
    q_perm: Tensor
    priorities: Tensor
    ranked: Tensor
    """A sample of each head's priorities, descending. It turns a density into a threshold."""


def _sample_queries(q: Tensor, video: Video) -> tuple[Tensor, Spread]:
    """Each head's mean query, and a `Spread` that holds only its queries yet."""
    sample = video.of(q)[:, _scattered(_MEAN_QUERIES, video.length, q.device)].transpose(1, 2)
    sample = F.pad(sample, (0, block_d(q) - q.shape[3]))
    mean = sample.mean(2, dtype=torch.float32).contiguous()
    return mean, new_spread((sample[:, :, : SPREAD_QUERIES.value] - mean[:, :, None]).to(q.dtype), video)


def _scattered(count: int, end: int, device: torch.device) -> Tensor:
    """Indices below `end`. A large prime step falls in with no grid's period."""
    return torch.arange(0, count * 2654435761, 2654435761, device=device) % end


def _ranked(priorities: Tensor) -> Tensor:
    blocks = priorities.shape[2]
    picks = _scattered(min(_RANKED_PRIORITIES, blocks * blocks), blocks * blocks, priorities.device)
    return priorities[:, :, picks // blocks, picks % blocks].sort(descending=True).values.float()


def _thresholds(ranked: Tensor, densities: Tensor) -> Tensor:
    ranks = (densities * ranked.shape[2]).long().clamp(0, ranked.shape[2] - 1)
    return ranked.gather(2, ranks).masked_fill(densities >= _DENSEST, -math.inf)


def _estimate(errors: Tensor, norms: Tensor) -> tuple[Tensor, Tensor]:
    """From each query's squares, the squared relative error, and a bound on it and on all denser ones."""
    total = norms.sum(3)
    ratios = errors.sum(3) / total
    standard_errors = torch.linalg.vector_norm(errors - ratios[..., None] * norms, dim=3) / total
    bounds = (ratios + _STANDARD_ERRORS * standard_errors).nan_to_num(math.inf)
    return ratios, bounds.flip(2).cummax(2).values.flip(2)


def _guess(densities: Tensor, bounds: Tensor, max_error: float) -> Tensor:
    """Where the error meets the budget, if it is a power of the density between those that were tried."""
    # An error that drops to nothing may do so anywhere between two densities, not just after the first.
    excess = (bounds.log() - 2 * math.log(max_error)).clamp(-2, 20)
    above, below = excess[..., :-1], excess[..., 1:]
    fractions = (above / (above - below).clamp(min=1e-6)).clamp(0, 1)
    return densities[0] * (fractions * densities.log().diff()).sum(-1).exp()


def find_plan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    reblocked: Order,
    tiles: Order,
    video: Video,
    scale_log2: float,
    max_error: float,
) -> Plan:
    packed, (mean_query, spread) = new_packed(q, video), _sample_queries(q, video)
    coarse, factors = (upload(table, q.device) for table in (_COARSE_DENSITIES, _FINE_FACTORS))

    def measure(candidate: _Candidate, densities: Tensor, queries: int) -> tuple[Tensor, Tensor, Tensor]:
        thresholds = _thresholds(candidate.ranked, densities)
        squares = probe(
            q, candidate.q_perm, packed, candidate.priorities, thresholds, video, scale_log2, queries
        )
        return thresholds, *_estimate(*squares)

    candidates, bounds = [], []
    for q_perm, k_perm in (tiles, reblocked):  # one buffer serves both in turn
        pack(k, v, k_perm, mean_query, video, scale_log2, packed, spread)
        priorities = block_priorities(video.of(q), q_perm, spread, scale_log2)
        candidates.append(_Candidate(q_perm, priorities, _ranked(priorities)))
        bounds.append(measure(candidates[-1], coarse.expand(*q_perm.shape[:2], -1), _COARSE_QUERIES)[2])
    guesses = _guess(coarse, torch.stack(bounds), max_error)
    guess, is_tiled = guesses.amin(0), guesses[0] < guesses[1]

    def choose(tiled: Tensor, other: Tensor) -> Tensor:
        return torch.where(is_tiled.view(*is_tiled.shape, *(1,) * (other.ndim - 2)), tiled, other)

    chosen = _Candidate(*map(choose, *candidates))
    del candidates, priorities
    pack(k, v, tiles.k_perm, mean_query, video, scale_log2, packed, only=is_tiled)
    thresholds, ratios, bound = measure(chosen, guess[..., None] * factors, _FINE_QUERIES)
    is_enough = bound <= max_error**2
    if video.key_lens is not None:  # see `sequence_of`
        is_enough &= (video.key_lens >= video.start + video.length)[:, None, None]
    threshold, level = thresholds.masked_fill(~is_enough, -math.inf).max(2)
    errors = ratios.gather(2, level[..., None])[..., 0].sqrt().masked_fill(threshold == -math.inf, 0)
    return Plan(chosen.q_perm, packed, chosen.priorities, threshold, is_tiled, errors)
