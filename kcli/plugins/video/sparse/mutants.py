"""Mistakes that sparse attention kernels make, for `verify --audit`."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from kcli.api import with_changed_input
from kcli.references.video import sparse
from kcli.references.video.reblock import BlockLayout, layout_of
from kcli.references.video.sparse import sparse_attention, summaries


def _with_summaries(wrong: Callable[..., tuple[Tensor, ...]]) -> Callable[..., Tensor]:
    return mock.patch.object(sparse, "summaries", wrong)(sparse_attention)


def _gaining(gain: float) -> Callable[..., tuple[Tensor, ...]]:
    def wrong(*blocks: Any) -> tuple[Tensor, ...]:
        keys, values, gains = summaries(*blocks)
        return keys, values, torch.full_like(gains, gain)

    return wrong


def _in_block_order(layout: BlockLayout, **inputs: Any) -> Tensor:
    out: Tensor = sparse_attention(layout=layout, **inputs)
    video_len = layout.q_perm.shape[2]
    video = out[:, inputs["video_start"] :][:, :video_len]
    video[:] = video.take_along_dim(layout.q_perm.long().mT[..., None], 1)
    return out


MUTANTS = {
    "no summaries": _with_summaries(_gaining(-torch.inf)),
    "no entropy": _with_summaries(_gaining(0)),
    "plain means as summaries": _with_summaries(lambda q, k, v, scale: summaries(q, k, v, 0)),
    "dropped last routed block": with_changed_input(sparse_attention, "route", lambda route: route[..., :-1]),
    "the keys' order for the queries": with_changed_input(
        sparse_attention, "layout", lambda layout: layout_of(layout.k_perm, layout.k_perm)
    ),
    "output left in block order": _in_block_order,
    "the video taken to come first": with_changed_input(sparse_attention, "video_start", lambda start: 0),
    "misread last key": with_changed_input(
        sparse_attention, "k", lambda k: torch.cat([k[:, :-1], -k[:, -1:]], 1)
    ),
}
