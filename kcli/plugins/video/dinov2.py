"""Real attention: one layer of facebook/dinov2-small over a photograph, as a video of one frame."""

import hashlib
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional as F

MODEL, LAYERS = "facebook/dinov2-small", 12
_PATCHES, _PATCH_PIXELS = 64, 14  # on a side
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's, as in training


class _Recorder(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.layers: list[tuple[Tensor, ...]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.scaled_dot_product_attention:
            self.layers.append(tuple(x.transpose(1, 2).half().contiguous() for x in args[:3]))
        return func(*args, **kwargs or {})


def recording_of(photo: str | None, layer: int) -> str:
    """The name of a file in the cache, which is recorded if it is not there."""
    from matplotlib.cbook import get_sample_data

    try:
        picture = (
            Path(photo or get_sample_data("grace_hopper.jpg", asfileobj=False)).expanduser().read_bytes()
        )
    except OSError as error:
        raise ValueError(f"--photo {photo!r}: {error.strerror}") from error
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "kcli").expanduser()
    path = cache / f"dinov2-{hashlib.sha256(picture).hexdigest()[:12]}-layer{layer}.safetensors"
    if not path.exists():
        tensors = dict(zip("qkv", _record(_pixels(picture, photo), path)[layer], strict=True))
        tensors |= {"grid": torch.tensor([1, _PATCHES, _PATCHES]), "video_start": torch.tensor(1)}
        cache.mkdir(parents=True, exist_ok=True)
        safetensors.torch.save_file(tensors, unfinished := path.with_suffix(f".{os.getpid()}"))
        unfinished.replace(path)
    return str(path)


def _pixels(picture: bytes, photo: str | None) -> Tensor:
    from PIL import Image, ImageOps

    try:
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(picture)))
    except OSError as error:
        raise ValueError(f"--photo {photo!r} is not a whole picture in a format that Pillow reads") from error
    if image.mode.startswith("I"):  # Pillow would clip its 16 bits to 8
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    colours = torch.tensor(np.asarray(image.convert("RGB").resize(2 * (_PATCHES * _PATCH_PIXELS,)))) / 255
    return ((colours - torch.tensor(_MEAN)) / torch.tensor(_DEVIATION)).permute(2, 0, 1)[None]


def _record(pixels: Tensor, path: Path) -> list[tuple[Tensor, ...]]:
    try:
        import transformers

        model = transformers.AutoModel.from_pretrained(MODEL, attn_implementation="sdpa")
    except (ImportError, OSError) as error:
        raise ValueError(
            f"--dinov2-layer needs transformers and {MODEL}, or {path} from a host that has them: {error}"
        ) from error
    with torch.no_grad(), _Recorder() as recorder:
        model(pixels)
    layers: list[tuple[Tensor, ...]] = recorder.layers
    return layers
