"""A video to reblock: the synthetic scene, an image model's attention, or a user's own tensors."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch

from kcli.api import DType, Inputs, itemsize, option_name, require_at_least, slice_of_wider, to_torch
from kcli.plugins.video import dinov2
from kcli.plugins.video.recording import read_recording
from kcli.plugins.video.scene import draw_head
from kcli.references.video.reblock import BLOCK

SCENE_NOTE = "the synthetic scenes reward this method, so only --qkv and --dinov2-layer show real attention"

_SCENE = {
    "grid": (21, 54, 64),
    "heads": 24,
    "head_dim": 128,
    "context": 0,
    "video_start": 0,
    "batch": 1,
    "dtype": "bf16",
}
_HALVES = {torch.float16: "fp16", torch.bfloat16: "bf16"}


@dataclass(frozen=True)
class Video:
    """The fields that are None are filled in, from the file or else with the scene's defaults."""

    grid: Annotated[tuple[int, int, int] | None, "Frames x height x width: 21x54x64, or the file's."] = None
    heads: Annotated[int | None, "24, or the file's."] = None
    head_dim: Annotated[int | None, "128, or the file's."] = None
    context: Annotated[int | None, "Tokens after the video, such as text: 0, or the file's."] = None
    batch: Annotated[int | None, "1, or the file's."] = None
    dtype: Annotated[DType | None, "bf16, or the file's. A file is cast to it."] = None
    layout_reuse: Annotated[
        Literal["independent", "q_from_k", "k_from_q"], "Whether one side's order serves both."
    ] = "independent"
    m2_side: Annotated[
        Literal["both", "key", "query", "none"], "Who is compared in the other side's metric."
    ] = "both"
    moment: Annotated[Literal["raw", "unit"], "unit normalises the rows that make the metric."] = "raw"
    pattern: Annotated[
        Literal["objects", "smooth", "noise"], "The scene's content. smooth favours Hilbert order."
    ] = "objects"
    beta: Annotated[float, "How much position weighs in the scene, against content."] = 0.5
    strides: Annotated[Literal["plain", "transposed", "sliced"], "How the tensors lie in memory."] = "plain"
    qkv: Annotated[str | None, "A .pt, .safetensors or .npz file of q, k and v, in place of the scene."] = (
        None
    )
    video_start: Annotated[int | None, "Tokens before the video: 0, or the file's."] = None
    dinov2_layer: Annotated[
        int | None, "Real attention in place of the scene: this layer of dinov2-small, from 0."
    ] = None
    photo: Annotated[
        str | None, "What dinov2-small looks at: a portrait that comes with matplotlib, or this file."
    ] = None

    def __post_init__(self) -> None:
        require_at_least(1, self, "grid", "heads", "batch")
        require_at_least(0, self, "context", "video_start")
        if self.dinov2_layer not in (None, *range(dinov2.LAYERS)):
            raise ValueError(
                f"--dinov2-layer is {self.dinov2_layer}, but must be from 0 to {dinov2.LAYERS - 1}"
            )
        if self.dinov2_layer is None and self.photo is not None:
            raise ValueError("--photo needs --dinov2-layer")
        if self.dinov2_layer is not None and self.qkv is not None:
            raise ValueError("--dinov2-layer cannot go with --qkv")
        if (file := self.file) is None and self.head_dim not in (None, *range(64, 129, 2)):
            raise ValueError(f"--head-dim is {self.head_dim}, but the scene needs an even one from 64 to 128")
        for name, value in (_SCENE if file is None else self._file_fields(file)).items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, value)
        if self.video_len < BLOCK:
            raise ValueError(f"--grid has {self.video_len} tokens, but must have at least {BLOCK}")

    def _file_fields(self, file: str) -> dict[str, Any]:
        tensors, saved_grid, saved_start = read_recording(file)
        batch, tokens, heads, head_dim = shape = tensors["q"].shape
        grid, source = self.grid or saved_grid, f"--qkv {file!r}" if self.qkv else dinov2.MODEL
        start = (self.video_start or 0) if saved_start is None else saved_start
        if head_dim > 128 or 0 in shape:
            raise ValueError(f"{source} holds {list(shape)}, but must hold [batch, tokens, heads, D ≤ 128]")
        if grid is None:
            raise ValueError(f"{source} has no entry grid, so give --grid TxHxW for its {tokens} tokens")
        if min(grid) < 1 or start + math.prod(grid) > tokens:
            after = f" after the first {start}" if start else ""
            raise ValueError(f"the grid {_typed(grid)} does not fit the {tokens} tokens of {source}{after}")
        if (self.pattern, self.beta) != (Video.pattern, Video.beta):
            raise ValueError(f"--pattern and --beta shape the scene, which {source} replaces")
        fixed = {"heads": heads, "head_dim": head_dim, "batch": batch}
        fixed |= {"video_start": start, "context": tokens - start - math.prod(grid)}
        for name, value in (fixed | {"grid": saved_grid or grid}).items():
            if getattr(self, name) not in (None, value):
                given = f"{option_name(name)} is {_typed(getattr(self, name))}"
                raise ValueError(f"{given}, but {source} has {_typed(value)}")
        return fixed | {"grid": grid, "dtype": _HALVES.get(tensors["q"].dtype, "fp32")}

    @property
    def file(self) -> str | None:
        return self.qkv if self.dinov2_layer is None else dinov2.recording_of(self.photo, self.dinov2_layer)

    @property
    def video_len(self) -> int:
        return math.prod(self.grid or ())

    @property
    def shape(self) -> tuple[int, int, int, int]:
        tokens = (self.video_start or 0) + self.video_len + (self.context or 0)
        return self.batch or 0, tokens, self.heads or 0, self.head_dim or 0

    @property
    def tensor_bytes(self) -> int:
        return math.prod(self.shape) * itemsize(str(self.dtype))


def _typed(value: object) -> str:
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value)


def draw(case: Video, device: torch.device, names: str) -> Inputs:
    """The tensors among "qkv" that `names` holds, and `reblock`'s other arguments."""
    tensors = {
        name: torch.randn(case.shape, dtype=to_torch(str(case.dtype)), device=device) for name in names
    }
    batch, _, heads, head_dim = case.shape
    if (file := case.file) is not None:
        for name, tensor in tensors.items():
            tensor.copy_(read_recording(file).tensors[name])
    elif case.pattern != "noise":
        for index in range(batch * heads):
            scene = draw_head(case.grid or (), case.beta, case.pattern == "objects", head_dim, device)
            for tensor, rows in zip(tensors.values(), scene, strict=False):
                tensor[index // heads, case.video_start :, index % heads][: case.video_len] = rows
    if case.strides == "transposed":
        tensors = {name: t.transpose(1, 2).contiguous().transpose(1, 2) for name, t in tensors.items()}
    elif case.strides == "sliced":
        tensors = {name: slice_of_wider(t, 3) for name, t in tensors.items()}
    options = "grid", "video_start", "layout_reuse", "m2_side", "moment"
    return tensors | {name: getattr(case, name) for name in options}


def video_first(x: Any, video_start: int) -> Any:
    """x [batch, tokens, ...], with the tokens before the video moved to the end. Attention does not mind."""
    return x.roll(-video_start, 1) if video_start else x
