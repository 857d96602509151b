"""Choosing the decoder's tiles and its number of workers, from shapes alone. Measured on an H100."""

import math
from typing import NamedTuple

from torch import Tensor

from kcli.kernels.paged.cache import token_count
from kcli.kernels.runtime.device import ceil_div, next_power_of_2, processor_count

_LEAST_SIDE = 16  # of a tensor-core product
_SMALL_BATCH, _CROWD, _LARGE_BATCH = 32, 128, 512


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
    grid: tuple[int, int, int]
    stages: int
    registers: int


def plan_decode(q: Tensor, v_cache: Tensor) -> Plan:
    batch, (heads, head_dim), (_, kv_heads, page_size, _) = len(q), q.shape[-2:], v_cache.shape
    queries = token_count(q) * heads // kv_heads
    dim = max(_LEAST_SIDE, next_power_of_2(head_dim))
    is_plain = q.itemsize == v_cache.itemsize == 2

    def fitting(tile_bytes: int, itemsize: int, most: int) -> int:
        return max(_LEAST_SIDE, min(tile_bytes // (dim * itemsize), most))

    state_rows = min(next_power_of_2(queries), fitting(16384 if is_plain else 8192, q.itemsize, 64))
    rows = max(_LEAST_SIDE, state_rows)
    # An fp8 or fp32 tile costs more arithmetic, which a larger one hides. Its scores must fit the registers.
    keys = fitting(8192 if is_plain else 16384, 4 if q.itemsize == 4 else v_cache.itemsize, 2048 // rows)
    run = run if (run := math.gcd(page_size, keys)) >= 16 else 0
    # Each sequence starts with a wait for memory. If they are many, more and leaner programs hide it.
    crowded = batch > _CROWD and is_plain and dim <= 128 and state_rows <= 8
    stages = 3  # two tiles of K and V in flight
    if is_plain and not run:
        stages = 5  # the same, behind the pages' own loads
    elif is_plain and batch > _SMALL_BATCH and not crowded:
        stages = 4  # a third tile pays only in a long launch
    elif q.itemsize == 4:
        stages = 2  # within sm_86's 99 KB
    sizes = Sizes(
        kv_heads, heads // kv_heads, head_dim, page_size, rows, state_rows, keys, dim, run,
        batch=_SMALL_BATCH if batch <= _SMALL_BATCH else _LARGE_BATCH,
        pieces=4 if crowded else min(32, 8192 // (state_rows * dim)), threads=128,
    )  # fmt: skip

    # A round number of workers cuts even batches at the sequences' ends, which is worth idle processors.
    processors = processor_count(q.device)
    programs = (processors - processors % 8 or processors) * (4 if crowded else 2)
    lanes = kv_heads * ceil_div(queries, rows)
    grid = lanes, max(1, programs // max(lanes, 1)), ceil_div(batch, sizes.batch)
    return Plan(sizes, grid, stages, registers=128 if crowded else 255)
