"""What differs between the models: where their self-attention is, and where the video lies in its tokens."""

from typing import Any, NamedTuple

import diffusers
from torch import Tensor, nn


class Family(NamedTuple):
    block_lists: tuple[str, ...]
    attention: str
    """A block's self-attention."""
    text: str | None
    """Whether it has text "before" or "after" the video. Only text after it may be padded."""
    frames_axis: int = 2
    """Of the latents, whose last two axes are the height and the width."""

    def self_attentions(self, model: nn.Module) -> list[str]:
        """Their names, in the order in which they run."""
        lists = ((name, len(getattr(model, name))) for name in self.block_lists)
        return [f"{name}.{index}.{self.attention}" for name, length in lists for index in range(length)]

    def grid(self, model: Any, latents: Tensor) -> tuple[int, ...]:
        patch = model.config.patch_size
        if isinstance(patch, int):
            patch = model.config.patch_size_t or 1, patch, patch
        sides = latents.shape[self.frames_axis], *latents.shape[3:]
        return tuple(side // size for side, size in zip(sides, patch, strict=True))


_FAMILIES = {
    diffusers.WanTransformer3DModel: Family(("blocks",), "attn1", None),
    diffusers.HunyuanVideoTransformer3DModel: Family(
        ("transformer_blocks", "single_transformer_blocks"), "attn", "after"
    ),
    diffusers.CogVideoXTransformer3DModel: Family(("transformer_blocks",), "attn1", "before", frames_axis=1),
}


def family_of(model: nn.Module) -> Family:
    return next(family for kind, family in _FAMILIES.items() if isinstance(model, kind))


def transformers_of(target: Any) -> dict[str, nn.Module]:
    """By their names in a pipeline. Wan 2.2 has two, or only the second."""
    parts = {name: getattr(target, name, None) for name in ("transformer", "transformer_2")}
    parts = {name: part for name, part in parts.items() if part is not None} or {"transformer": target}
    return {name: _unwrapped(part) for name, part in parts.items()}


def _unwrapped(part: Any) -> nn.Module:
    """torch.compile and PEFT put a model inside a module of their own."""
    for module in part.modules() if isinstance(part, nn.Module) else ():
        if isinstance(module, tuple(_FAMILIES)):
            return module
    known = ", ".join(kind.__name__ for kind in _FAMILIES)
    raise TypeError(
        f"kcli's sparse attention does not know {type(part).__name__}. It takes {known}, or their pipelines"
    )
