"""Loading and storing rows of one head of q, k, v or their gradients: [sequences, heads, rows, D]."""

from typing import NamedTuple

import triton
import triton.language as tl

from kcli.kernels.common.numerics import is_within


class Strides(NamedTuple):
    sequence: int
    head: int
    row: int
    dim: int


class Head(NamedTuple):
    pointer: tl.tensor
    strides: Strides


@triton.jit
def open_head(
    base_ptr: tl.tensor, strides: Strides, plane: tl.tensor, HEADS: tl.constexpr, GROUP: tl.constexpr = 1
) -> Head:
    """A plane's head or, with GQA, the KV head of its GROUP."""
    sequence, head = (plane // HEADS).to(tl.int64), (plane % HEADS // GROUP).to(tl.int64)
    return Head(base_ptr + sequence * strides.sequence + head * strides.head, strides)


@triton.jit
def _locate(head: Head, rows: tl.tensor, end: tl.tensor, dims: tl.tensor, HEAD_DIM: tl.constexpr) -> tl.tuple:
    row_ptrs = head.pointer + rows[:, None].to(tl.int64) * head.strides.row
    pointers = row_ptrs + dims[None, :].to(tl.int64) * head.strides.dim
    return pointers, is_within(rows, end)[:, None] & (dims < HEAD_DIM)[None, :]


@triton.jit
def load_rows(
    head: Head, rows: tl.tensor, end: tl.tensor, dims: tl.tensor, HEAD_DIM: tl.constexpr
) -> tl.tensor:
    pointers, mask = _locate(head, rows, end, dims, HEAD_DIM)
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def store_rows(
    head: Head,
    rows: tl.tensor,
    end: tl.tensor,
    dims: tl.tensor,
    HEAD_DIM: tl.constexpr,
    values: tl.tensor,
    ADD: tl.constexpr,
) -> None:
    pointers, mask = _locate(head, rows, end, dims, HEAD_DIM)
    if ADD:
        values += tl.load(pointers, mask=mask)
    tl.store(pointers, values, mask=mask)
