"""The block layout, and how tokens are checked and addressed on both sides of it."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kcli.kernels.runtime.arguments import FLOAT_DTYPES, check_tensor

BLOCK_TOKENS = 64
BLOCK = tl.constexpr(BLOCK_TOKENS)
HEAD_DIMS = (64, 128)


class BlockLayout(NamedTuple):
    """Each is int32 [batch, heads, N]: perm[position] = id, and inverse[id] = position."""

    q_perm: Tensor
    q_inverse: Tensor
    k_perm: Tensor
    k_inverse: Tensor


class Strides(NamedTuple):
    batch: int
    token: int
    head: int
    dim: int


def check_alike(axes: tuple[str, ...] = ("batch", "tokens", "heads"), **tensors: Tensor) -> None:
    """The tensors have one shape, dtype and device: `axes`, and then a head size that the kernels take."""
    (first_name, first), *others = tensors.items()
    check_tensor(first_name, first, (*axes, "head_dim"), FLOAT_DTYPES)
    if first.shape[-1] not in HEAD_DIMS:
        raise ValueError(f"{first_name} has head size {first.shape[-1]}, but must have 64 or 128")
    for name, tensor in others:
        check_tensor(name, tensor, first.shape, (first.dtype,), first.device)


@triton.jit
def cta_head(batch_heads: tl.tensor) -> tl.tuple:
    """This CTA's index in batch · heads, and its index among that head's CTAs.

    Adjacent CTAs take adjacent heads, whose rows are usually adjacent in memory.
    """
    return (tl.program_id(0) % batch_heads).to(tl.int64), tl.program_id(0) // batch_heads


@triton.jit
def rows_at(
    x_ptr: tl.tensor,
    strides: Strides,
    heads: tl.tensor,
    head: tl.tensor,
    ids: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    """Pointers [ids, D] into a tensor [batch, tokens, heads, D]."""
    x_ptr += head // heads * strides.batch + head % heads * strides.head
    dims = tl.arange(0, HEAD_DIM).to(tl.int64)
    return x_ptr + ids.to(tl.int64)[:, None] * strides.token + dims[None, :] * strides.dim
