"""A user's own q, k and v, read from a file."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

_SHORT_NAMES = {"query": "q", "key": "k", "value": "v"}


class Recording(NamedTuple):
    tensors: dict[str, Tensor]
    """q and k, and v if the file has it, as [batch, tokens, heads, D]."""
    grid: tuple[int, ...] | None
    video_start: int | None


def read_recording(name: str) -> Recording:
    path = Path(name).expanduser()
    try:
        return _read(path, path.stat().st_mtime_ns)
    except (OSError, ValueError) as error:
        raise ValueError(f"--qkv {name!r}: {getattr(error, 'strerror', None) or error}") from error


@functools.lru_cache(maxsize=1)
def _read(path: Path, modified: int) -> Recording:
    entries = _by_name(_load(path))
    tensors = {name: entries[name] for name in "qkv" if name in entries}
    for name, tensor in tensors.items():
        if not (isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.ndim in (3, 4)):
            found = f"{tensor.dtype} {list(tensor.shape)}" if isinstance(tensor, Tensor) else "not a tensor"
            raise ValueError(f"{name} is {found}, but must be floating-point [batch, tokens, heads, D]")
        if tensor.shape != tensors["q"].shape:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but q has {list(tensors['q'].shape)}")
    return Recording(
        {name: _token_major(tensor) for name, tensor in tensors.items()},
        _grid(entries.get("grid")),
        _video_start(entries.get("video_start")),
    )


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        try:
            if path.suffix.lower() == ".safetensors":
                return safetensors.torch.load_file(path)
            if path.suffix.lower() == ".npz":
                return {name: torch.from_numpy(array) for name, array in np.load(file).items()}
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:
            raise ValueError(
                "it is not a whole .safetensors, .npz or torch.save file of only tensors and plain values"
            ) from error


def _by_name(saved: Any) -> dict[str, Any]:
    if isinstance(saved, Sequence) and len(saved) in (2, 3):
        return dict(zip("qkv", saved, strict=False))
    if not isinstance(saved, Mapping):
        raise ValueError(
            f"it holds one {type(saved).__name__}, but must hold q, k and v, by name or in order"
        )
    entries = {}
    for key, value in saved.items():
        name = _SHORT_NAMES.get(str(key).lower(), str(key).lower())
        if name in entries and name in ("q", "k", "v", "grid", "video_start"):
            raise ValueError(f"it has more than one entry that could be {name}")
        entries[name] = value
    if missing := [name for name in "qk" if name not in entries]:
        raise ValueError(f"it has no {missing[0]} among {list(saved)[:8]}")
    return entries


def _token_major(tensor: Tensor) -> Tensor:
    """The batch axis may be missing, and heads may come first, as SDPA takes them: there are more tokens."""
    tensor = tensor.detach() if tensor.ndim == 4 else tensor.detach()[None]
    return tensor.transpose(1, 2) if tensor.shape[1] < tensor.shape[2] else tensor


def _grid(saved: Any) -> tuple[int, ...] | None:
    if saved is None:
        return None
    sides = saved.flatten().tolist() if isinstance(saved, Tensor) else saved
    if not (isinstance(sides, Sequence) and len(sides) == 3 and all(isinstance(side, int) for side in sides)):
        raise ValueError("its grid must be three whole numbers: T, H and W")
    return tuple(sides)


def _video_start(saved: Any) -> int | None:
    start = saved.item() if isinstance(saved, Tensor) and saved.numel() == 1 else saved
    if start is not None and not (isinstance(start, int) and start >= 0):
        raise ValueError("its video_start must be one whole number, from 0 up")
    return start
