"""The decoder's config, from shapes alone. The heuristic was measured on an H100."""

from typing import Annotated, NamedTuple

from torch import Tensor

from kcli.kernels.paged.cache import cache_problem, token_count
from kcli.kernels.paged.gather import page_run
from kcli.kernels.runtime.config import (
    MIN_MMA_SIDE,
    MaxRegisters,
    MmaSide,
    Stages,
    Warps,
    configured,
    mma_side,
    powers_of_2,
)
from kcli.kernels.runtime.device import stream_k_sms
from kcli.kernels.runtime.integers import next_power_of_2

_SMALL_BATCH, _LARGE_BATCH = 32, 128


class DecodeConfig(NamedTuple):
    block_m: Annotated[int, powers_of_2(16, 64)]  # queries in a CTA: packed (token, head) rows of a KV head
    block_n: MmaSide  # keys in a tile
    block_batch: Annotated[int, powers_of_2(2, 512)]  # sequences that are scheduled together
    block_splits: Annotated[int, powers_of_2(1, 32)]  # partials that the combine loads at once
    ctas: Annotated[int, range(1, 8193)]  # to aim for, over all KV heads and query blocks
    num_warps: Warps
    num_stages: Stages
    maxnreg: MaxRegisters


def decode_config(q: Tensor, v_cache: Tensor, page_size: int, has_key_mask: bool) -> DecodeConfig:
    batch, (heads, head_dim), kv_heads = len(q), q.shape[-2:], v_cache.shape[1]
    block_d = mma_side(max(head_dim, v_cache.shape[3]))
    is_16_bit = q.itemsize == v_cache.itemsize == 2

    def rows_in(tile_bytes: int, itemsize: int, at_most: int) -> int:
        return max(MIN_MMA_SIDE, min(tile_bytes // (block_d * itemsize), at_most))

    max_queries = rows_in(16384 if is_16_bit else 8192, q.itemsize, at_most=64)
    queries = min(next_power_of_2(token_count(q) * heads // kv_heads), max_queries)
    # fp8, fp32 and a mask add instructions, which a larger tile hides. The scores must fit in registers.
    block_n = rows_in(
        8192 if is_16_bit and not has_key_mask else 16384,
        4 if q.itemsize == 4 else v_cache.itemsize,
        at_most=2048 // max(MIN_MMA_SIDE, queries),
    )
    # Each sequence starts with a memory stall. With many sequences, higher occupancy hides it.
    high_occupancy = batch > _LARGE_BATCH and is_16_bit and block_d <= 128 and queries <= 8
    stages = 3  # two K and V tiles in flight
    if is_16_bit and (has_key_mask or not page_run(page_size, block_n)):
        stages = 5  # the same, since the loads of the mask or page ids take stages too
    elif is_16_bit and batch > _SMALL_BATCH and not high_occupancy:
        stages = 4  # a third tile pays only in a long launch
    elif q.itemsize == 4:
        stages = 2  # within sm_86's 99 KB of shared memory
    if block_d > 256:  # where the smallest tile is already twice as large
        stages = 1 if q.itemsize == 4 else 3
    # With a multiple of 8 CTAs, equal sequences are rarely split. That is worth a few idle SMs.
    config = DecodeConfig(
        block_m=max(MIN_MMA_SIDE, queries),
        block_n=block_n,
        block_batch=_SMALL_BATCH if batch <= _SMALL_BATCH else 512,
        block_splits=4 if high_occupancy else min(32, 8192 // (queries * block_d)),
        ctas=stream_k_sms(q.device) * (4 if high_occupancy else 2),
        num_warps=4,
        num_stages=stages,
        maxnreg=128 if high_occupancy else 255,
    )
    problem = cache_problem(q, v_cache, page_size) | {"tokens": token_count(q), "key_mask": has_key_mask}
    return configured(config, q.device, batch=next_power_of_2(batch), **problem)
