"""The TMA descriptors of the caches, and which caches can have one."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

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


def describer(cache: Tensor, sizes: Sizes, padding: str) -> Callable[[int], TensorDescriptor]:
    """From the address of a cache with this layout to its descriptor. fp8 goes as pairs, in fp16's place."""
    dtype, pack = (cache.dtype, 1) if cache.itemsize == 2 else (torch.float16, 2)
    shape = [*cache.shape[:3], sizes.head_dim // pack]
    strides = [*(stride // pack for stride in cache.stride()[:3]), 1]
    columns = min(BOX_COLUMNS.value, sizes.block_d // pack)
    box, layout = [1, 1, sizes.page_run, columns], swizzled(columns, rank=4)

    @functools.lru_cache(maxsize=1024)  # a model has a cache for each layer
    def describe(address: int) -> TensorDescriptor:
        return TensorDescriptor(_Address(address, dtype), shape, strides, box, layout, padding)

    return describe
