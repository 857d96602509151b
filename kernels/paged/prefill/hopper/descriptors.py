"""The TMA descriptors of the caches, and which caches can have one."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from kcli.kernels.paged.cache import CacheStrides
from kcli.kernels.paged.prefill.call import Sizes
from kcli.kernels.paged.prefill.hopper.layouts import BOX_COLUMNS, swizzled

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


def describe(
    address: int, dtype: torch.dtype, pages: int, strides: CacheStrides, sizes: Sizes, padding: str
) -> TensorDescriptor:
    """A box is one strip of a run of keys. fp8 goes in pairs as fp16, which TMA can pad with NaN."""
    dtype, pack = (dtype, 1) if dtype.itemsize == 2 else (torch.float16, 2)
    columns = min(BOX_COLUMNS.value, sizes.block_d // pack)
    return TensorDescriptor(
        _Address(address, dtype),
        shape=[pages, sizes.kv_heads, sizes.page_size, sizes.head_dim // pack],
        strides=[strides.page // pack, strides.head // pack, strides.slot // pack, 1],
        block_shape=[1, 1, sizes.page_run, columns],
        layout=swizzled(columns, rank=4),
        padding=padding,
    )
