"""Choosing the decoder's tiles and its number of workers, from shapes alone. Measured on an H100."""

import math
from typing import NamedTuple

from kcli.kernels.common.launch import next_power_of_2

_SMALL_BATCH, _LARGE_BATCH = 32, 512


class Sizes(NamedTuple):
    """What the kernel is compiled for."""

    kv_heads: int
    group: int
    head_dim: int
    page_size: int
    rows: int
    """Queries in a block, padded for the tensor cores."""
    state_rows: int
    """The same, padded only to a power of two."""
    keys: int
    dim: int
    run: int
    """Keys of a tile that are sure to share a page, or 0 where those are too few to be worth it."""
    batch: int
    """Sequences whose tiles are dealt out together."""
    pieces: int
    """States that a join loads at once."""
    threads: int


class Plan(NamedTuple):
    sizes: Sizes
    programs: int
    stages: int
    registers: int


def plan_decode(batch: int, tokens: int, heads: int, kv_heads: int, page_size: int, head_dim: int, q_bytes: int, cache_bytes: int, processors: int) -> Plan:
    X = EXPERIMENT
    dim = max(16, next_power_of_2(head_dim))  # 16 is a tensor-core product's least side
    rows_in_8_kib = max(16, 8192 // (dim * q_bytes))
    state_rows = min(next_power_of_2(tokens * heads // kv_heads), rows_in_8_kib, X.get("maxrows", 64))
    state_rows = X.get("state_rows", state_rows)
    keys = X.get("keys", min(128, rows_in_8_kib * (4 if cache_bytes == 1 and q_bytes == 2 else 1)))
    run = math.gcd(page_size, keys)
    sizes = Sizes(
        kv_heads, heads // kv_heads, head_dim, page_size, max(16, state_rows), state_rows, keys, dim,
        run if run * X.get("runs", 8) >= keys else 0, _SMALL_BATCH if batch <= _SMALL_BATCH else _LARGE_BATCH,
        min(32, max(1, X.get("JF", 8192) // (state_rows * dim))), 32 * X.get("warps", 4),
    )  # fmt: skip
    return Plan(sizes, X.get("P", 2 * (processors - processors % 8 or processors)), X.get("stages", 3), X.get("regs", 255))


EXPERIMENT = {}
