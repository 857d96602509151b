"""Summing the partials of a weight's gradient. PyTorch's reduction is slow on so tall and narrow a matrix."""

import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.common.dependent_launch import pdl_launch_dependents, pdl_wait
from kcli.kernels.runtime.compat import INTERPRETING
from kcli.kernels.runtime.integers import ceil_div
from kcli.kernels.runtime.launch import Launch, cache_by_layout, compiler_options, pdl_options

_BLOCK_ROWS, _BLOCK_COLS = (4, 128) if INTERPRETING else (512, 8)


@triton.jit(do_not_specialize=["rows", "cols"])
def sum_rows_kernel(
    partials_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    col = tl.program_id(0) * BLOCK_COLS + tl.arange(0, BLOCK_COLS)[None, :]
    total = tl.zeros([BLOCK_ROWS, BLOCK_COLS], tl.float32)
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    for first in range(0, rows, BLOCK_ROWS):
        row = first + tl.arange(0, BLOCK_ROWS)[:, None]
        total += tl.load(partials_ptr + row.to(tl.int64) * cols + col, (row < rows) & (col < cols), 0.0)
    tl.store(out_ptr + col, tl.sum(total, axis=0, keep_dims=True), col < cols)


def sum_partials(partials: Tensor, weight: Tensor) -> Tensor:
    _prepare((partials, weight), None)(partials, grad := weight.new_empty(weight.shape))
    return grad


@cache_by_layout
def _prepare(tensors: tuple[Tensor, Tensor], _: None) -> Launch:
    partials, weight = tensors
    return Launch(
        sum_rows_kernel,
        (ceil_div(weight.numel(), _BLOCK_COLS),),
        rows=partials.numel() // weight.numel(),
        cols=weight.numel(),
        BLOCK_ROWS=_BLOCK_ROWS,
        BLOCK_COLS=_BLOCK_COLS,
        num_warps=8,
        **compiler_options(),
        **pdl_options(weight.device),
    )
