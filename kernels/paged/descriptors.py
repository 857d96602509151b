"""The TMA descriptors of the caches, and which caches can have one."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from kcli.kernels.common.hopper.layouts import BOX_COLUMNS, swizzled

_ALIGNMENT = 16


class _Address(NamedTuple):
    """Stands for a cache, so that a descriptor that is kept does not keep its memory."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


def has_aligned_rows(tensor: Tensor) -> bool:
    """In multiples of 16 elements, which is what Triton specialises a stride on."""
    *outer, inner = tensor.stride()
    return inner == 1 and not any(size % _ALIGNMENT or size == 0 for size in (*outer, tensor.shape[-1]))


def layout_of(cache: Tensor) -> Tensor:
    """Its shape, strides and dtype, without its memory."""
    return torch.empty_strided(cache.shape, cache.stride(), dtype=cache.dtype, device="meta")


def describe(
    address: int, cache: Tensor, page_run: int, block_d: int, padding: str, heads: int = 1
) -> TensorDescriptor:
    """A box is a strip of a run of keys, in `heads` heads.

    fp8 goes in pairs as fp16, which TMA can pad with NaN.
    """
    dtype, pack = (cache.dtype, 1) if cache.itemsize == 2 else (torch.float16, 2)
    columns = min(BOX_COLUMNS.value, block_d // pack)
    return TensorDescriptor(
        _Address(address, dtype),
        shape=[*cache.shape[:3], cache.shape[3] // pack],
        strides=[*(stride // pack for stride in cache.stride()[:3]), 1],
        block_shape=[1, heads, page_run, columns],
        layout=swizzled(columns, rank=4),
        padding=padding,
    )
