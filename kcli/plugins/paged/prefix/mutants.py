"""Mistakes that cascades make, for `verify --audit`."""

from collections.abc import Callable
from typing import Any

import torch

from kcli import references
from kcli.api import with_changed_input
from kcli.plugins.paged.decode import mutants


def _dropping_key(offset: int) -> Any:
    return lambda prefix_len, **given: mutants.dropping_key(max(prefix_len + offset, 0))(**given)


def _prefix_counted_twice(prefix_len: int, seq_lens: Any, block_tables: Any, **rest: Any) -> Any:
    table = torch.cat([block_tables[:, : prefix_len // rest["k_cache"].shape[2]], block_tables], dim=1)
    return references.paged_decode(seq_lens=seq_lens + prefix_len, block_tables=table, **rest)


MUTANTS: dict[str, Callable[..., Any]] = {
    "dropped last key of the prefix": _dropping_key(-1),
    "dropped first key of the suffix": _dropping_key(0),
    "dropped last token": with_changed_input(
        references.shared_prefix_decode, "seq_lens", lambda lengths: lengths - 1
    ),
    "accumulator not rescaled": lambda prefix_len, **given: mutants.not_rescaled(**given),
    "prefix counted twice": _prefix_counted_twice,
    "suffix pages taken as shared": with_changed_input(
        references.shared_prefix_decode, "prefix_len", lambda length: 2 * length
    ),
    "another sequence's query": with_changed_input(
        references.shared_prefix_decode, "q", lambda q: q.roll(1, dims=0)
    ),
    "given scale ignored": with_changed_input(references.shared_prefix_decode, "scale", lambda scale: None),
}
