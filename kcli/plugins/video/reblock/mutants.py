"""Mistakes that reblocking makes, for `verify --audit`."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from kcli import references
from kcli.api import with_changed_input
from kcli.references.video.reblock import BLOCK, BlockLayout, layout_of


def _unsorted_blocks(**inputs: Any) -> BlockLayout:
    layout = references.reblock(**inputs)
    for perm in (layout.q_perm, layout.k_perm):
        perm[..., :BLOCK] = perm[..., :BLOCK].flip(-1)
    return layout_of(layout.q_perm, layout.k_perm)


def _exchanged_tokens(**inputs: Any) -> BlockLayout:
    layout = references.reblock(**inputs)
    for perm in (layout.q_perm, layout.k_perm):
        perm[..., [0, -1]] = perm[..., [-1, 0]]
        for block in perm.split(BLOCK, -1):
            block.copy_(block.sort().values)
    return layout_of(layout.q_perm, layout.k_perm)


def _own_metric(q: Tensor, k: Tensor, **options: Any) -> BlockLayout:
    return layout_of(references.reblock(q, q, **options).q_perm, references.reblock(k, k, **options).k_perm)


MUTANTS: dict[str, Callable[..., Any]] = {
    "raster order": with_changed_input(references.reblock, "k", lambda k: k * 0),
    "no metric": with_changed_input(references.reblock, "m2_side", lambda side: "none"),
    "its own side's metric": _own_metric,
    "other moment": with_changed_input(
        references.reblock, "moment", lambda moment: "raw" if moment == "unit" else "unit"
    ),
    "sample in raster order": with_changed_input(references.reblock, "grid", lambda g: (math.prod(g), 1, 1)),
    "one order for both sides": with_changed_input(references.reblock, "layout_reuse", lambda _: "q_from_k"),
    "unsorted block": _unsorted_blocks,
    "first and last token exchanged": _exchanged_tokens,
}
