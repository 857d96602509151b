"""Checks on the arguments that the video calls share."""

import math
from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np
from torch import Tensor

from kcli.kernels.runtime.arguments import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    autocast,
    autocast_dtype,
    check_count,
    check_number,
    check_tensor,
)
from kcli.kernels.video.layout import BLOCK_TOKENS, MAX_HEAD_DIM

_LONGEST_SIDE = 1 << 21  # three coordinates must fit one 64-bit rank on the Hilbert curve


def check_head_size(name: str, x: Tensor) -> None:
    if not 0 < x.shape[-1] <= MAX_HEAD_DIM:
        raise ValueError(f"{name} has head size {x.shape[-1]}, but must have 1 to {MAX_HEAD_DIM}")


def check_tokens(q: Tensor, key_lens: Tensor | None, **others: Tensor) -> tuple[Tensor, ...]:
    """Returns q, k and perhaps v, in autocast's dtype if that is on."""
    check_tensor("q", q, ("batch", "tokens", "heads", "head_dim"), FLOAT_DTYPES)
    check_head_size("q", q)
    if dtype := autocast_dtype(q):
        q, others = q.to(dtype), {name: autocast(tensor, dtype) for name, tensor in others.items()}
    batch, tokens, heads, head_dim = q.shape
    kv_heads: int | str = "kv_heads"
    for name, tensor in others.items():
        check_tensor(name, tensor, (batch, tokens, kv_heads, head_dim), (q.dtype,), q.device)
        kv_heads = tensor.shape[2]
        if kv_heads != heads and (kv_heads == 0 or heads % kv_heads):
            raise ValueError(f"{name} has {kv_heads} heads, but their number must divide q's {heads}")
    if key_lens is not None:
        check_tensor("key_lens", key_lens, (batch,), INDEX_DTYPES, q.device)
    return q, *others.values()


def check_scale(scale: float | None, q: Tensor) -> float:
    return q.shape[3] ** -0.5 if scale is None else check_number("scale", scale)


def check_grid(grid: Iterable[int]) -> tuple[int, ...]:
    sides = grid.tolist() if isinstance(grid, Tensor | np.ndarray) else grid
    sides = tuple(sides) if isinstance(sides, Iterable) else ()
    if len(sides) != 3 or not all(
        isinstance(side, Integral) and 0 < int(side) <= _LONGEST_SIDE for side in sides
    ):
        raise ValueError(f"grid is {grid!r}, but must be (T, H, W): three ints from 1 to {_LONGEST_SIDE}")
    return tuple(map(int, sides))


def check_fit(grid: tuple[int, ...], video_start: int, q: Tensor) -> None:
    if check_count("video_start", video_start) + math.prod(grid) > q.shape[1]:
        room = max(0, q.shape[1] - video_start)
        after = f" after video_start={video_start}" if video_start else ""
        raise ValueError(
            f"grid {grid} has {math.prod(grid)} tokens, but q has only {room}{after}: "
            f"its shape {list(q.shape)} is read as [batch, tokens, heads, head_dim]"
        )


def check_layout(layout: Any, q: Tensor, video_start: int | None) -> int:
    """Returns the video's start."""
    if not (hasattr(layout, "q_perm") and hasattr(layout, "k_perm")):
        raise TypeError(f"layout is a {type(layout).__name__}, but must be a BlockLayout")
    batch, tokens, heads, _ = q.shape
    check_tensor("layout.q_perm", layout.q_perm, (batch, heads, "video_tokens"), INDEX_DTYPES, q.device)
    check_tensor("layout.k_perm", layout.k_perm, layout.q_perm.shape, INDEX_DTYPES, q.device)
    own_start = getattr(layout, "video_start", None)
    start = (own_start or 0) if video_start is None else check_count("video_start", video_start)
    if own_start is not None and own_start != start:
        raise ValueError(f"video_start is {start}, but layout was built with video_start={own_start}")
    if not BLOCK_TOKENS <= (video_len := layout.q_perm.shape[2]) <= tokens - start:
        raise ValueError(
            f"layout orders {video_len} tokens, but must order at least {BLOCK_TOKENS}, "
            f"and at most the {max(0, tokens - start)} that q has from video_start={start} on"
        )
    return start


def check_density(density: float) -> float:
    if not 0 < (number := check_number("density", density)) <= 1:
        raise ValueError(f"density is {density}, but must be above 0 and at most 1")
    return number
