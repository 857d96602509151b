"""The attention implementation "kcli" for Hugging Face transformers."""

from transformers import AttentionInterface, AttentionMaskInterface

from kcli.integrations.transformers.attention import attend
from kcli.integrations.transformers.mask import create_mask

__all__ = ["register"]


def register() -> None:
    """Let models be loaded with `attn_implementation="kcli"`."""
    AttentionInterface.register("kcli", attend)
    AttentionMaskInterface.register("kcli", create_mask)
