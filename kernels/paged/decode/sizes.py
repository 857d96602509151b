"""The compile-time constants of the decoder."""

from typing import NamedTuple


class Sizes(NamedTuple):
    kv_heads: int
    group: int  # query heads for each KV head
    head_dim: int
    v_head_dim: int
    page_size: int
    block_m: int  # queries in a CTA, padded for the tensor cores
    partial_rows: int  # the same, padded only to a power of two
    block_n: int  # keys in a tile
    block_d: int  # the head sizes, padded
    block_dv: int
    block_batch: int  # sequences that are scheduled together
    block_splits: int  # partials that the combine loads at once
    page_run: int  # see `gather.page_run`
    threads: int
