"""The search for each head's order and least density, without a wait for the GPU.

A small sample tries each order at densities far apart, which gives a guess. A larger one then tries the
better order at densities around that guess. What is chosen was measured, and not interpolated.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from kcli.kernels.runtime.device import meanwhile, upload
from kcli.kernels.video.budget.priority import block_priorities
from kcli.kernels.video.budget.probe import probe, probed_channels
from kcli.kernels.video.layout import MAX_HEAD_DIM, Video, block_d
from kcli.kernels.video.reblock.function import order_tokens, side_metric
from kcli.kernels.video.reblock.hilbert import cached_sample
from kcli.kernels.video.sparse.pack import SPREAD_QUERIES, Packed, Spread, new_packed, new_spread, pack

_MEAN_QUERIES, _COARSE_QUERIES, _FINE_QUERIES = 1024, 256, 512
_COARSE_DENSITIES = torch.tensor(
    [1 / 128, 1 / 64, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 0.84], dtype=torch.float32, device="cpu"
)
_FINE_FACTORS = torch.tensor([0.92, 1.03, 1.14, 1.28, 1.5, 1.9, 2.6, 4], dtype=torch.float32, device="cpu")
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


def _sample_queries(q: Tensor, video: Video) -> tuple[Tensor, Spread]:
    """Each head's mean query, and a `Spread` that holds only its queries yet."""
    sample = video.of(q)[:, _scattered(_MEAN_QUERIES, video.length, q.device)].transpose(1, 2)
    sample = F.pad(sample, (0, block_d(q) - q.shape[3]))
    mean = sample.mean(2, dtype=torch.float32).contiguous()
    return mean, new_spread((sample[:, :, : SPREAD_QUERIES.value] - mean[:, :, None]).to(q.dtype), video)


def _scattered(count: int, end: int, device: torch.device) -> Tensor:
    """Indices below `end`. A large prime step falls in with no grid's period."""
    return torch.arange(0, count * 2654435761, 2654435761, device=device) % end


def _thresholds(priorities: Tensor, blocks: int, densities: Tensor) -> Tensor:
    """The quantiles of a sample of each head's priorities."""
    pairs = priorities.shape[2] * blocks
    picks = _scattered(min(_RANKED_PRIORITIES, pairs), pairs, priorities.device)
    ranked = priorities[:, :, picks // blocks, picks % blocks].sort(descending=True).values
    ranks = (densities * len(picks)).long().clamp(0, len(picks) - 1).expand(*ranked.shape[:2], -1)
    return ranked.gather(2, ranks).float().masked_fill(densities >= _DENSEST, -math.inf)


def _estimate(squares: Tensor) -> tuple[Tensor, Tensor]:
    """From the probe's result, the squared relative error, and a bound on it and on all denser ones."""
    errors, norms = squares[..., :-1, :], squares[..., -1:, :]
    total = norms.sum(-1)
    ratios = errors.sum(-1) / total
    standard_errors = torch.linalg.vector_norm(errors - ratios[..., None] * norms, dim=-1) / total
    bounds = (ratios + _STANDARD_ERRORS * standard_errors).nan_to_num(math.inf)
    return ratios, bounds.flip(-1).cummax(-1).values.flip(-1)


def guess_density(densities: Tensor, squares: Tensor, max_error: float) -> Tensor:
    """Where the error meets the budget, if it is a power of the density between those that were tried."""
    # One stray query can make a guess ten times too high, so the worst counts as the second worst.
    errors, norms = squares[..., :-1, :], squares[..., -1:, :]
    bounds = _estimate(torch.cat([errors.minimum(errors.topk(2).values[..., 1:]), norms], -2))[1]
    # An error that drops to nothing may do so anywhere between two densities, not just after the first.
    excess = (bounds.log() - 2 * math.log(max_error)).clamp(-2, 20)
    above, below = excess[..., :-1], excess[..., 1:]
    fractions = (above / (above - below).clamp(min=1e-6)).clamp(0, 1)
    return densities[0] * (fractions * densities.log().diff()).sum(-1).exp()


def _reblocked(q: Tensor, k: Tensor, grid: tuple[int, ...], video: Video) -> Tensor:
    """One order for both sides takes half the time of two, and needs no more density."""
    metric = side_metric(video.of(q), video.of(k), grid, "key", "both", "raw")
    return order_tokens(video.of(k), video.length, metric)


def find_plan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grid: tuple[int, ...],
    given: Order | None,
    video: Video,
    scale_log2: float,
    max_error: float,
) -> Plan:
    """Fixed tiles compete with the given order, or else with `reblock`'s."""
    # 64 tokens along the Hilbert curve fill a compact cell of the grid.
    tiles = upload(cached_sample(grid, video.length), q.device).int().repeat(len(q), q.shape[2], 1)
    packed, (mean_query, spread) = new_packed(q, video), _sample_queries(q, video)
    coarse, factors = (upload(table, q.device) for table in (_COARSE_DENSITIES, _FINE_FACTORS))

    def measure(q_perm: Tensor, rows: int, densities: Tensor, queries: int) -> tuple[Tensor, Tensor, Tensor]:
        priorities = block_priorities(video.of(q), q_perm, spread, scale_log2, rows)
        thresholds = _thresholds(priorities, video.blocks, densities)
        return (
            priorities,
            thresholds,
            probe(q, q_perm, packed, priorities, thresholds, video, scale_log2, queries),
        )

    def try_order(q_perm: Tensor, k_perm: Tensor, channels: int = MAX_HEAD_DIM) -> Tensor:
        # One buffer serves both orders in turn, so only the second needs all of V.
        pack(k, v, k_perm, mean_query, video, scale_log2, packed, spread, channels=channels)
        return measure(q_perm, min(_COARSE_QUERIES, video.blocks), coarse, _COARSE_QUERIES)[2]

    if given is None:
        perm = torch.empty_like(tiles)
        # Alone, much of reblocking leaves the GPU half idle.
        with meanwhile(q.device, lambda: perm.copy_(_reblocked(q, k, grid, video))):
            tiled = try_order(tiles, tiles, probed_channels(_COARSE_QUERIES))
        given = Order(perm, perm)
    else:
        tiled = try_order(tiles, tiles, probed_channels(_COARSE_QUERIES))
    guesses = guess_density(coarse, torch.stack([try_order(*given), tiled]), max_error)
    guess, is_tiled = guesses.amin(0), guesses[1] < guesses[0]

    q_perm = tiles.where(is_tiled[..., None], given.q_perm)
    pack(k, v, tiles, mean_query, video, scale_log2, packed, spread, only=is_tiled)
    priorities, thresholds, squares = measure(q_perm, video.blocks, guess[..., None] * factors, _FINE_QUERIES)
    ratios, bound = _estimate(squares)
    is_enough = bound <= max_error**2
    if video.key_lens is not None:  # see `sequence_of`
        is_enough &= (video.key_lens >= video.start + video.length)[:, None, None]
    threshold, level = thresholds.masked_fill(~is_enough, -math.inf).max(2)
    errors = ratios.gather(2, level[..., None])[..., 0].sqrt().masked_fill(threshold == -math.inf, 0)
    return Plan(q_perm, packed, priorities, threshold, is_tiled, errors)
