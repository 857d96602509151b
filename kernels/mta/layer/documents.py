"""Packed documents and padding: which keys a row sees, and which of its columns a band stores.

A small table [B, L, 2] holds each position's first visible key, and the end of its document. A row is stored
only from the aligned column at or before its first key, so the tiles between documents cost nothing.

A row of padding sees no key, and stores one aligned block of zeros. A run of padding is cut at the blocks'
ends, so that all rows of a run, as of a document, are stored from the same column.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.dependent_launch import pdl_launch_dependents, pdl_wait
from kcli.kernels.common.numerics import is_within
from kcli.kernels.mta.layer.bands import ALIGNMENT
from kcli.kernels.runtime.compat import INTERPRETING
from kcli.kernels.runtime.launch import Launch, cache_by_layout, compiler_options, pdl_options

_SCAN_BLOCK = 32 if INTERPRETING else 2048


class Document(NamedTuple):
    """That of one position, or of each of several. No field falls from one position to the next."""

    first_key: tl.tensor  # in padding, the position after its own
    first_stored: tl.tensor
    end: tl.tensor


@triton.jit
def document_at(
    documents_ptr: tl.tensor, sequence: tl.tensor, positions: tl.tensor, length: tl.tensor
) -> Document:
    """Without a table, a sequence is one document. Positions past its end count as its last."""
    if documents_ptr is None:
        document = Document(tl.zeros_like(positions), tl.zeros_like(positions), length)
    else:
        positions = tl.minimum(positions, length - 1)
        pointers = documents_ptr + (sequence.to(tl.int64) * length + positions) * 2
        first_key = tl.load(pointers)
        first_stored = tl.minimum(first_key, positions) // ALIGNMENT * ALIGNMENT
        document = Document(first_key, first_stored, tl.load(pointers + 1))
    return document


@triton.jit
def is_visible(cols: tl.tensor, first_key: tl.tensor, row: tl.tensor) -> tl.tensor:
    return is_within(cols - first_key, row + 1 - first_key)


@triton.jit(do_not_specialize=["sequence_stride", "length"])
def documents_kernel(
    ids_ptr: tl.tensor,
    documents_ptr: tl.tensor,
    sequence_stride: tl.tensor,
    position_stride: tl.tensor,
    length: tl.tensor,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A running maximum finds the latest boundary: one CTA scans for starts, one backward for ends."""
    sequence, backward = tl.program_id(0).to(tl.int64), tl.program_id(1)
    ids_ptr += sequence * sequence_stride
    documents_ptr += sequence * length * 2 + backward
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    latest = tl.zeros([], tl.int32)
    for first in range(0, length, BLOCK):
        steps = first + tl.arange(0, BLOCK)
        positions = steps + backward * (length - 1 - 2 * steps)
        ids = tl.load(ids_ptr + positions.to(tl.int64) * position_stride, mask=steps < length)
        passed = (positions + 2 * backward - 1).to(tl.int64)
        passed_ids = tl.load(ids_ptr + passed * position_stride, mask=(steps > 0) & (steps < length))
        is_boundary = (ids != passed_ids) | ((ids < 0) & ((positions + backward) % ALIGNMENT == 0))
        boundaries = tl.associative_scan(tl.where(is_boundary, steps, latest), 0, _larger)
        latest = tl.max(boundaries)
        first_keys = tl.where(ids < 0, positions + 1, boundaries)
        values = first_keys + backward * (length - boundaries - first_keys)
        tl.store(documents_ptr + positions * 2, values, mask=steps < length)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


def documents_table(doc_ids: Tensor | None) -> Tensor | None:
    if doc_ids is None:
        return None
    documents = doc_ids.new_empty((*doc_ids.shape, 2), dtype=torch.int32)
    _prepare((doc_ids,), None)(doc_ids, documents)
    return documents


@cache_by_layout
def _prepare(tensors: tuple[Tensor], _: None) -> Launch:
    (doc_ids,) = tensors
    return Launch(
        documents_kernel,
        (doc_ids.shape[0], 2),
        sequence_stride=doc_ids.stride(0),
        position_stride=doc_ids.stride(1),
        length=doc_ids.shape[1],
        BLOCK=_SCAN_BLOCK,
        **compiler_options(),
        **pdl_options(doc_ids.device),
    )
