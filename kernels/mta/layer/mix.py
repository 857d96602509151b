"""Mixing heads: a GEMM [heads, heads] · [heads, columns], in place.

A CTA owns one row of every head of a sequence, and goes along it. softmax.py does the same, and fuses the
mixes that are next to the softmax. The kernel here is for a mix that follows a convolution instead.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.dependent_launch import pdl_launch_dependents, pdl_wait
from kcli.kernels.common.numerics import dot
from kcli.kernels.mta.layer.bands import (
    BAND_ARGUMENTS,
    Band,
    count_splits,
    is_stored,
    plane_start,
    row_end,
    row_start,
)
from kcli.kernels.mta.layer.config import RowConfig, mix_config
from kcli.kernels.mta.layer.documents import document_at
from kcli.kernels.runtime.config import MIN_MMA_SIDE, configured, mma_side
from kcli.kernels.runtime.device import sm_count
from kcli.kernels.runtime.launch import Launch, cache_by_sizes, compiler_options, pdl_options


class Row(NamedTuple):
    """One row of every head of a sequence."""

    sequence: tl.tensor
    index: tl.tensor
    first_key: tl.tensor
    first_stored: tl.tensor
    starts: tl.tensor  # [heads, 1], in a buffer
    is_head: tl.tensor  # [heads, 1]; the others only pad the tile


@triton.jit
def cta_row(
    documents_ptr: tl.tensor,
    origin: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> Row:
    sequences = tl.num_programs(0) // (end - first)
    # The longest rows go first.
    sequence, index = tl.program_id(0) % sequences, end - 1 - tl.program_id(0) // sequences
    first_key, first_stored, _ = document_at(documents_ptr, sequence, index, length)
    heads = tl.arange(0, BLOCK_HEADS)[:, None]
    starts = plane_start(sequence * HEADS + heads, origin, end) + row_start(index, origin)
    return Row(sequence, index, first_key, first_stored, starts, heads < HEADS)


@triton.jit
def count_tiles(row: Row, BLOCK_COLS: tl.constexpr) -> tl.tensor:
    return tl.cdiv(row_end(row.index) - row.first_stored, BLOCK_COLS)


@triton.jit
def tile_cols(row: Row, tile: tl.tensor, BLOCK_COLS: tl.constexpr) -> tl.tensor:
    return row.first_stored + tile * BLOCK_COLS + tl.arange(0, BLOCK_COLS)[None, :]


@triton.jit
def load_tile(buffer_ptr: tl.tensor, row: Row, cols: tl.tensor) -> tl.tensor:
    mask = is_stored(cols, row.first_stored, row.index, row.is_head)
    return tl.load(buffer_ptr + row.starts + cols, mask, 0.0)


@triton.jit
def store_tile(buffer_ptr: tl.tensor, row: Row, cols: tl.tensor, tile: tl.tensor) -> None:
    tl.store(buffer_ptr + row.starts + cols, tile, is_stored(cols, row.first_stored, row.index, row.is_head))


@triton.jit
def _square(HEADS: tl.constexpr, BLOCK_HEADS: tl.constexpr) -> tl.tuple:
    outputs, inputs = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_HEADS)[None, :]
    return outputs * HEADS + inputs, (outputs < HEADS) & (inputs < HEADS)


@triton.jit
def load_mix(weight_ptr: tl.tensor, HEADS: tl.constexpr, BLOCK_HEADS: tl.constexpr) -> tl.tensor:
    offsets, is_weight = _square(HEADS, BLOCK_HEADS)
    return tl.load(weight_ptr + offsets, mask=is_weight, other=0.0)


@triton.jit
def mixed(weight: tl.tensor, tile: tl.tensor) -> tl.tensor:
    return dot(weight, tile.to(weight.dtype), None)


@triton.jit
def empty_mix_grad(BLOCK_HEADS: tl.constexpr, SPLITS: tl.constexpr) -> tl.tensor:
    """With few heads it is too small to divide among warps, so they split the reduction instead (split-K)."""
    return tl.zeros(
        [SPLITS, BLOCK_HEADS, BLOCK_HEADS] if SPLITS > 1 else [BLOCK_HEADS, BLOCK_HEADS], tl.float32
    )


@triton.jit
def add_mix_grad(total: tl.tensor, grad: tl.tensor, tile: tl.tensor) -> tl.tensor:
    if len(total.shape) == 2:
        total = dot(grad, tl.trans(tile), total)
    else:
        SHAPE: tl.constexpr = (grad.shape[0], total.shape[0], grad.shape[1] // total.shape[0])
        total = dot(
            tl.permute(tl.reshape(grad, SHAPE), 1, 0, 2), tl.permute(tl.reshape(tile, SHAPE), 1, 2, 0), total
        )
    return total


@triton.jit
def store_mix_grad(partials_ptr: tl.tensor, total: tl.tensor, HEADS: tl.constexpr) -> None:
    if len(total.shape) == 3:
        total = tl.sum(total, axis=0)
    offsets, is_weight = _square(HEADS, total.shape[0])
    pointers = partials_ptr + tl.program_id(0).to(tl.int64) * (HEADS * HEADS) + offsets
    tl.store(pointers, tl.load(pointers, mask=is_weight) + total, mask=is_weight)


@triton.jit(do_not_specialize=BAND_ARGUMENTS)
def mix_kernel(
    buffer_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    grad_ptr: tl.tensor,  # backward; or None
    partials_ptr: tl.tensor,  # backward; or None
    documents_ptr: tl.tensor,  # or None
    origin: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    STAGES: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    row = cta_row(documents_ptr, origin, first, end, length, HEADS, BLOCK_HEADS)
    tiles = count_tiles(row, BLOCK_COLS)
    weight = load_mix(weight_ptr, HEADS, BLOCK_HEADS)
    weight_grad = empty_mix_grad(BLOCK_HEADS, SPLITS)
    for index in tl.range(tl.program_id(1), tiles, tl.num_programs(1), num_stages=STAGES):
        cols = tile_cols(row, index, BLOCK_COLS)
        tile = load_tile(buffer_ptr, row, cols)
        if grad_ptr is not None:
            grad = load_tile(grad_ptr, row, cols)
            if partials_ptr is not None:
                weight_grad = add_mix_grad(weight_grad, grad, tile)
            store_tile(grad_ptr, row, cols, mixed(tl.trans(weight), grad))
        store_tile(buffer_ptr, row, cols, mixed(weight, tile))
    if partials_ptr is not None:
        store_mix_grad(partials_ptr, weight_grad, HEADS)


def mix(
    buffer: Tensor,
    weight: Tensor,
    grad: Tensor | None,
    partials: Tensor | None,
    documents: Tensor | None,
    band: Band,
) -> None:
    """Backward, it also turns `grad` into the input's gradient, and adds to `partials` (`mix_partials`)."""
    launch = _prepare(band, partials is not None, weight.itemsize, weight.device)
    launch(buffer, weight, grad, partials, documents)


def mix_partials(weight: Tensor, largest: Band) -> Tensor:
    """A zeroed partial of the weight's gradient for each CTA. Without atomics, the sum is deterministic."""
    return weight.new_zeros((largest.sequences * largest.rows, *weight.shape), dtype=torch.float32)


def ctas_per_row(band: Band, device: torch.device) -> int:
    """More than one where a few long rows would leave most SMs idle."""
    return count_splits(band, 4 * sm_count(device) // (band.sequences * band.rows))


def row_arguments(band: Band, config: RowConfig) -> dict[str, Any]:
    """A launch's keywords that all row kernels share."""
    constants = {
        "BLOCK_HEADS": mma_side(band.heads),
        "BLOCK_COLS": config.block_cols,
        "STAGES": config.num_stages,
    }
    return band.arguments | constants | compiler_options(config)


def mix_grad_splits(heads: int, config: RowConfig) -> int:
    return min(config.num_warps, config.block_cols // MIN_MMA_SIDE) if heads <= 32 else 1


@cache_by_sizes
def _prepare(band: Band, has_partials: bool, itemsize: int, device: torch.device) -> Launch:
    config = configured(mix_config(band.heads, itemsize), device, **band.problem(itemsize))
    grid = band.sequences * band.rows, 1 if has_partials else ctas_per_row(band, device)
    return Launch(
        mix_kernel,
        grid,
        **row_arguments(band, config),
        SPLITS=mix_grad_splits(band.heads, config),
        **pdl_options(device),
    )
