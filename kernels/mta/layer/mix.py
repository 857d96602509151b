"""Mixing heads: a product [heads, heads] · [heads, columns] on the tensor cores, in place.

A program owns one row of every head of a sequence, and walks along it. softmax.py does the same, and fuses
the mixes that adjoin the softmax. The kernel here is for a mix that a convolution parts from it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.dependent_launch import early_launch, let_next_start, wait_for_previous
from kcli.kernels.common.numerics import dot
from kcli.kernels.mta.layer.bands import BAND_ARGUMENTS, Band, plane_start, row_end, row_start, zero_unless
from kcli.kernels.runtime.device import INTERPRETING, next_power_of_2, processor_count
from kcli.kernels.runtime.launch import Launch, remember

_LEAST_SHARE = 128 if INTERPRETING else 1024  # columns of a row that are worth a program


class Row(NamedTuple):
    """One row of every head of a sequence."""

    sequence: tl.tensor
    index: tl.tensor
    starts: tl.tensor  # [heads, 1], in a buffer
    ends: tl.tensor  # [heads, 1]; 0 for the heads that only pad the tile


@triton.jit
def own_row(
    origin: tl.tensor, first: tl.tensor, end: tl.tensor, HEADS: tl.constexpr, BLOCK_HEADS: tl.constexpr
) -> Row:
    sequences = tl.num_programs(0) // (end - first)
    # The longest rows go first.
    sequence, index = tl.program_id(0) % sequences, end - 1 - tl.program_id(0) // sequences
    heads = tl.arange(0, BLOCK_HEADS)[:, None]
    starts = plane_start(sequence * HEADS + heads, origin, end) + row_start(index, origin)
    return Row(sequence, index, starts, zero_unless(heads < HEADS, row_end(index)))


@triton.jit
def load_tile(buffer_ptr: tl.tensor, row: Row, cols: tl.tensor) -> tl.tensor:
    return tl.load(buffer_ptr + row.starts + cols, mask=cols < row.ends, other=0.0)


@triton.jit
def store_tile(buffer_ptr: tl.tensor, row: Row, cols: tl.tensor, tile: tl.tensor) -> None:
    tl.store(buffer_ptr + row.starts + cols, tile, mask=cols < row.ends)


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
    """With few heads it is too small to share out, so each warp adds up some columns of all of it."""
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
def store_mix_grad(terms_ptr: tl.tensor, total: tl.tensor, HEADS: tl.constexpr) -> None:
    if len(total.shape) == 3:
        total = tl.sum(total, axis=0)
    offsets, is_weight = _square(HEADS, total.shape[0])
    pointers = terms_ptr + tl.program_id(0).to(tl.int64) * (HEADS * HEADS) + offsets
    tl.store(pointers, tl.load(pointers, mask=is_weight) + total, mask=is_weight)


@triton.jit(do_not_specialize=BAND_ARGUMENTS)
def mix_kernel(
    buffer_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    grad_ptr: tl.tensor,  # backward; or None
    terms_ptr: tl.tensor,  # backward; or None
    origin: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    HEADS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    STAGES: tl.constexpr,
    SPLITS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    row = own_row(origin, first, end, HEADS, BLOCK_HEADS)
    wait_for_previous(EARLY)
    let_next_start(EARLY)
    weight = load_mix(weight_ptr, HEADS, BLOCK_HEADS)
    weight_grad = empty_mix_grad(BLOCK_HEADS, SPLITS)
    tiles = tl.cdiv(row_end(row.index), BLOCK_COLS)
    for index in tl.range(tl.program_id(1), tiles, tl.num_programs(1), num_stages=STAGES):
        cols = index * BLOCK_COLS + tl.arange(0, BLOCK_COLS)[None, :]
        tile = load_tile(buffer_ptr, row, cols)
        if grad_ptr is not None:
            grad = load_tile(grad_ptr, row, cols)
            if terms_ptr is not None:
                weight_grad = add_mix_grad(weight_grad, grad, tile)
            store_tile(grad_ptr, row, cols, mixed(tl.trans(weight), grad))
        store_tile(buffer_ptr, row, cols, mixed(weight, tile))
    if terms_ptr is not None:
        store_mix_grad(terms_ptr, weight_grad, HEADS)


def mix(buffer: Tensor, weight: Tensor, grad: Tensor | None, terms: Tensor | None, band: Band) -> None:
    """Also turns `grad`, the result's gradient, into the input's, and adds to `terms`, from `mix_terms`."""
    _prepare(band, terms is not None, weight.itemsize, weight.device)(buffer, weight, grad, terms)


def mix_terms(weight: Tensor, largest: Band) -> Tensor:
    """Zeros for each program to add its share of the gradient to. Without atomics, reruns give equal bits."""
    return weight.new_zeros((largest.sequences * largest.rows, *weight.shape), dtype=torch.float32)


def programs_a_row(band: Band, device: torch.device) -> int:
    """More than one where a few long rows would leave most SMs idle."""
    return max(1, min(2 * processor_count(device) // (band.sequences * band.rows), band.end // _LEAST_SHARE))


def choose_row_tile(
    heads: int, itemsize: int, *, warps: int = 4, has_scores: bool = True
) -> tuple[dict[str, int], int]:
    """A row kernel's constants, as measured on an H100, and the SPLITS of a mix's gradient.

    `warps` holds for up to 16 heads. Scores are fp32, and so leave room for fewer stages.
    """
    block_heads = max(16, next_power_of_2(heads))
    warps = 8 if block_heads > 64 else warps if block_heads == 16 else 4
    cols = max(16, 2048 * min(warps, 4) // (itemsize * block_heads))
    stages = 4 - has_scores if itemsize == 2 and block_heads <= 64 else 2
    constants = {"BLOCK_HEADS": block_heads, "BLOCK_COLS": cols, "STAGES": stages, "num_warps": warps}
    return constants, warps if block_heads <= 32 else 1


@remember
def _prepare(band: Band, has_terms: bool, itemsize: int, device: torch.device) -> Launch:
    constants, splits = choose_row_tile(band.heads, itemsize, has_scores=False)
    grid = band.sequences * band.rows, 1 if has_terms else programs_a_row(band, device)
    return Launch(mix_kernel, grid, **band.arguments, **constants, SPLITS=splits, **early_launch(device))
