"""A work item: a block of one sequence's packed GQA rows in one KV head, over one split of its keys."""

from typing import NamedTuple

import triton
import triton.language as tl

from kcli.kernels.paged.cache import PackedStrides
from kcli.kernels.paged.gather import BlockTable
from kcli.kernels.paged.prefill.call import Call, OuterStrides


class Item(NamedTuple):
    """All fields are int32. A sequence's rows are numbered query · group + head in the group."""

    sequence: tl.tensor
    kv_head: tl.tensor
    first_row: tl.tensor
    end_row: tl.tensor
    first_token: tl.tensor  # where the sequence begins in q
    first_position: tl.tensor  # of the sequence's first query among its keys
    first_key: tl.tensor  # of those that any of the sequence's queries sees
    end_key: tl.tensor
    first_tile: tl.tensor
    tiles: tl.tensor  # at least 1
    split: tl.tensor
    splits: tl.tensor
    first_slot: tl.tensor  # split 0's, in the workspace


class Queries(NamedTuple):
    token: tl.tensor  # in q
    head: tl.tensor
    position: tl.tensor
    exists: tl.tensor


@triton.jit
def queries_at(rows: tl.tensor, item: Item, SIZES: tl.constexpr) -> Queries:
    """`rows` count from the item's first."""
    packed = item.first_row + rows
    query = (packed.to(tl.uint32) // SIZES.group).to(tl.int32)  # unsigned division is cheaper
    head = item.kv_head * SIZES.group + packed - query * SIZES.group
    return Queries(item.first_token + query, head, item.first_position + query, packed < item.end_row)


@triton.jit
def row_pointers(
    base_ptr: tl.tensor, strides: PackedStrides, token: tl.tensor, head: tl.tensor, dims: tl.tensor
) -> tl.tensor:
    """[rows, channels] of q or the output. `dims` is [1, channels]."""
    rows = token.to(tl.int64) * strides.token + head.to(tl.int64) * strides.head
    return base_ptr + rows[:, None] + dims.to(tl.int64) * strides.dim


@triton.jit
def q_pointers(call: Call, queries: Queries, dims: tl.tensor, SIZES: tl.constexpr) -> tl.tuple:
    """And their mask."""
    pointers = row_pointers(call.pointers.q, call.strides.q, queries.token, queries.head, dims)
    return pointers, queries.exists[:, None] & (dims < SIZES.head_dim)


@triton.jit
def table_of(call: Call, item: Item) -> BlockTable:
    row_ptr = call.pointers.table + item.sequence.to(tl.int64) * call.stride_table_batch
    return BlockTable(row_ptr, call.strides.table_page, call.pages)


@triton.jit
def head_offset(item: Item, STRIDES: tl.constexpr, outer: OuterStrides) -> tl.tensor:
    """Of the item's KV head in a cache."""
    return item.kv_head.to(tl.int64) * (STRIDES.head if outer.head is None else outer.head)


@triton.jit
def mask_row(call: Call, item: Item) -> tl.tensor:
    return call.pointers.mask + item.sequence.to(tl.int64) * call.stride_mask_batch


@triton.jit
def unmasked_tiles(call: Call, item: Item, SIZES: tl.constexpr) -> tl.tuple:
    """The range of tiles in which all the item's rows see every key. Its end may come before its start."""
    first, end = item.first_key, item.end_key
    if SIZES.causal:
        end = tl.minimum(end, item.first_position + item.first_row // SIZES.group + 1)
    if call.window_left is not None:
        first = tl.maximum(first, item.first_position + (item.end_row - 1) // SIZES.group - call.window_left)
    return tl.cdiv(first, SIZES.block_n), tl.maximum(end, 0) // SIZES.block_n
