"""The configs of the whole multi-token attention. The heuristics were measured on an H100."""

from typing import Annotated, NamedTuple

import torch

from kcli.kernels.runtime.compat import INTERPRETING
from kcli.kernels.runtime.config import (
    MIN_MMA_SIDE,
    MaxRegisters,
    MmaSide,
    Stages,
    Warps,
    mma_side,
    powers_of_2,
)


class BandConfig(NamedTuple):
    workspace_bytes: Annotated[int, range(1 << 36)]  # of all buffers, unless `min_rows` need more
    min_rows: Annotated[int, range(1, 1 << 16)]


def band_config() -> BandConfig:
    # Every band reads all keys and their gradients, which would dominate a short one's time.
    return BandConfig(1 << 20, min_rows=64) if INTERPRETING else BandConfig(480 << 20, min_rows=384)


class ConvConfig(NamedTuple):
    """A CTA is always one warp."""

    ctas_per_sm: Annotated[int, range(1, 33)]  # in a wave, which their rows are chosen to fill
    unroll: Annotated[int, range(1, 17)]
    num_stages: Stages
    maxnreg: MaxRegisters


class ConvGradConfig(ConvConfig):
    """The same fields, for the weight's gradient."""


def _is_worth_unrolling(kernel_rows: int, window: int, itemsize: int) -> bool:
    """A loop that spills gains nothing, and is slow to compile."""
    return itemsize == 2 and kernel_rows * window <= 256 and not INTERPRETING


def conv_config(kernel_rows: int, window: int, dtype: torch.dtype, fp32_source: bool) -> ConvConfig:
    # An SM holds 12 CTAs of up to 168 registers, and 8 of more. fp16's TF32 parts need far more.
    is_small = kernel_rows <= 6 and window <= 32
    capped = is_small and (dtype == torch.bfloat16 or (dtype == torch.float16 and not fp32_source))
    unroll = 2 if capped and fp32_source else 3
    unroll = unroll if _is_worth_unrolling(kernel_rows, window, dtype.itemsize) else 1
    return ConvConfig(12 if capped else 8, unroll, num_stages=3, maxnreg=168 if capped else None)


def conv_grad_config(kernel_rows: int, window: int, itemsize: int, of_scores: bool) -> ConvGradConfig:
    # Triton does not pipeline a loop that only forwards a value, so each iteration must replace all rows.
    unroll = kernel_rows if _is_worth_unrolling(kernel_rows, window, itemsize) else 1
    # Rows of fp32 scores fill the shared memory before 8 CTAs fill the registers.
    return ConvGradConfig(7 if of_scores and unroll > 1 else 8, unroll, num_stages=3, maxnreg=None)


class LastRowsConfig(NamedTuple):
    """The convolutions in a step of generation."""

    block_cols: Annotated[int, powers_of_2(256, 4096)]
    prefetch: Annotated[int, range(1, 32)]  # rows that are loaded ahead
    num_warps: Warps
    maxnreg: MaxRegisters


def last_rows_config() -> LastRowsConfig:
    return LastRowsConfig(1024, prefetch=3, num_warps=4, maxnreg=None)


class RowConfig(NamedTuple):
    """The fields of the kernels in which a CTA owns one row of every head."""

    block_cols: Annotated[int, powers_of_2(16, 512)]
    num_warps: Warps
    num_stages: Stages


class MixConfig(RowConfig): ...


class SoftmaxConfig(RowConfig): ...


class SoftmaxBackwardConfig(RowConfig): ...


def _row_config(heads: int, itemsize: int, warps: int, stages: int) -> RowConfig:
    """`warps` holds for up to 16 heads, and `stages` for up to 64 in 16 bits."""
    block_heads = mma_side(heads)
    warps = 8 if block_heads > 64 else warps if block_heads == 16 else 4
    block_cols = max(MIN_MMA_SIDE, 2048 * min(warps, 4) // (itemsize * block_heads))
    return RowConfig(block_cols, warps, stages if itemsize == 2 and block_heads <= 64 else 2)


def mix_config(heads: int, itemsize: int) -> MixConfig:
    return MixConfig(*_row_config(heads, itemsize, warps=4, stages=4))


def softmax_config(heads: int, itemsize: int) -> SoftmaxConfig:
    return SoftmaxConfig(*_row_config(heads, itemsize, warps=4, stages=3))  # fp32 scores leave room for 3


def softmax_backward_config(heads: int, itemsize: int, has_post_mix: bool) -> SoftmaxBackwardConfig:
    warps = 2 if has_post_mix or itemsize == 4 else 1
    return SoftmaxBackwardConfig(*_row_config(heads, itemsize, warps, stages=3))


class QKConfig(NamedTuple):
    block_rows: MmaSide
    block_cols: MmaSide
    block_dim: MmaSide
    num_warps: Warps
    num_stages: Stages
    span: Annotated[int, powers_of_2(256, 4096)]  # keys of one CTA


class PVConfig(NamedTuple):
    block_rows: MmaSide
    block_cols: MmaSide
    block_dim: MmaSide
    num_warps: Warps
    num_stages: Stages
    ctas_per_sm: Annotated[int, range(1, 17)]  # split-KV aims at so many


class DKVConfig(NamedTuple):
    block_rows: MmaSide
    block_cols: Annotated[int, powers_of_2(16, 64)]  # or a document's rows could start within a tile
    block_dim: MmaSide
    num_warps: Warps
    num_stages: Stages


def dkv_config(head_dim: int, itemsize: int) -> DKVConfig:
    """The other two GEMMs start from it too."""
    side, block_dim = 128 // itemsize, min(256 // itemsize, mma_side(head_dim))
    return DKVConfig(side, side, block_dim, num_warps=4, num_stages=4)


def qk_config(head_dim: int, itemsize: int, rows: int) -> QKConfig:
    config = QKConfig(*dkv_config(head_dim, itemsize), span=512)
    config = config._replace(num_stages=min(3, 1024 // (head_dim * itemsize)))
    if rows <= MIN_MMA_SIDE:
        return config._replace(block_rows=MIN_MMA_SIDE, span=256)
    return config._replace(block_dim=32 if head_dim % 64 else 64)


def pv_config(head_dim: int, itemsize: int, rows: int) -> PVConfig:
    config = PVConfig(*dkv_config(head_dim, itemsize), ctas_per_sm=3)
    return config._replace(block_rows=MIN_MMA_SIDE, num_stages=3) if rows <= MIN_MMA_SIDE else config
