"""The tree's shape, which depends on the number of blocks alone.

A node makes up to four levels of cuts with one set of landmarks. A round takes all nodes of one depth.
A node's cuts are numbered like a heap: the first is 1, and the sides of cut i are cut by 2i and 2i + 1.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.runtime.device import CACHED_GRIDS

CUT_SLOTS = tl.constexpr(16)


class Span(NamedTuple):
    first: int
    blocks: int
    cut: int
    """For a cut, its number. For a node, the number of its last cut."""


class Spans(NamedTuple):
    """The nodes or cuts that one launch takes: consecutive rows of the tree's table."""

    first_row: int
    rows: int
    max_blocks: int


class Round(NamedTuple):
    nodes: Spans
    levels: list[Spans]


class Tree(NamedTuple):
    table: Tensor
    rounds: list[Round]


@functools.lru_cache(maxsize=CACHED_GRIDS)
def plan_tree(blocks: int) -> Tree:
    table: list[Span] = []

    def add(spans: list[Span]) -> Spans:
        table.extend(spans)
        return Spans(len(table) - len(spans), len(spans), max(span.blocks for span in spans))

    rounds, children = [], [Span(0, blocks, 1)]
    while nodes := [child._replace(cut=_last_cut(child.blocks)) for child in children if child.blocks > 1]:
        children, levels = [], []
        cuts = [(node._replace(cut=1), node.cut) for node in nodes]
        while cuts:
            levels.append(add([cut for cut, _ in cuts]))
            sides = [(side, last) for cut, last in cuts for side in _sides(cut)]
            children += [side for side, last in sides if side.cut > last]
            cuts = [(side, last) for side, last in sides if side.cut <= last]
        rounds.append(Round(add(nodes), levels))
    return Tree(torch.tensor(table, dtype=torch.int32, device="cpu"), rounds)


def _last_cut(blocks: int) -> int:
    levels = min(blocks, int(CUT_SLOTS.value)).bit_length() - 1
    return (1 << levels) - 1


def _sides(cut: Span) -> tuple[Span, Span]:
    left = (cut.blocks + 1) // 2
    return Span(cut.first, left, 2 * cut.cut), Span(cut.first + left, cut.blocks - left, 2 * cut.cut + 1)


@triton.jit
def load_span(table_ptr: tl.tensor, row: tl.tensor) -> Span:
    table_ptr += 3 * row
    return Span(tl.load(table_ptr), tl.load(table_ptr + 1), tl.load(table_ptr + 2))
