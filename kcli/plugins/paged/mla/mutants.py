"""Mistakes that MLA decoders make, for `verify --audit`."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from kcli import references
from kcli.plugins.paged.decode.mutants import misreading, not_rescaled, paged_mutants, queries_in_reverse

_changing = functools.partial(misreading, references.mla_decode)
_OF_ANY_DECODER = (
    "dropped last token",
    "dropped first token",
    "dropped key at a split's start",
    "one token too many",
    "plain mean of V",
    "log-sum-exp in base 2",
    "K's scale ignored",
    "V's scale ignored",
    "bad page read",
)


def _as_decoder(decoder: Callable[..., Any]) -> Callable[..., Any]:
    """A mutant of `paged_decode`, run on the latent cache."""

    def mutant(kv_cache: Tensor, latent_dim: int, kv_scale: float | None = None, **rest: Any) -> Any:
        keys = kv_cache[:, None]
        return decoder(
            k_cache=keys, v_cache=keys[..., :latent_dim], k_scale=kv_scale, v_scale=kv_scale, **rest
        )

    return mutant


def _values_from_the_end(k_cache: Tensor, v_cache: Tensor, **rest: Any) -> Any:
    return references.paged_decode(k_cache=k_cache, v_cache=k_cache[..., -v_cache.shape[3] :], **rest)


def _without_channels(first: int, end: int | None) -> Callable[..., Any]:
    """In the scores. They count from the latent part's end."""

    def mutant(q: Tensor, latent_dim: int, **rest: Any) -> Any:
        q = q.clone()
        q[..., latent_dim + first : None if end is None else latent_dim + end] = 0
        return references.mla_decode(q, latent_dim=latent_dim, **rest)

    return mutant


def _scale_from_width(q: Tensor, scale: float, **rest: Any) -> Any:
    return references.mla_decode(q, scale=q.shape[-1] ** -0.5, **rest)


_decoders = paged_mutants(references.paged_decode)
MUTANTS: dict[str, Callable[..., Any]] = {
    **{name: _as_decoder(_decoders[name]) for name in _OF_ANY_DECODER},
    "new tokens at each other's positions": _as_decoder(queries_in_reverse),
    "accumulator not rescaled": _as_decoder(not_rescaled),
    "values from the row's end": _as_decoder(_values_from_the_end),
    "rotary channels left out": _without_channels(0, None),
    "last latent channels left out": _without_channels(-16, 0),
    "scale from the cache's width": _scale_from_width,
    "another head's query": _changing("q", lambda q: q.roll(1, dims=-2)),
}
