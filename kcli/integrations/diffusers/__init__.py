"""Sparse attention within an error budget for diffusers' video models. docs/video.md is its manual."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

from torch import nn

from kcli.integrations.diffusers.mode import SparseMode
from kcli.integrations.diffusers.models import family_of, transformers_of
from kcli.integrations.diffusers.stats import Call, Stats
from kcli.kernels.runtime.arguments import check_count
from kcli.kernels.video.budget.function import check_max_error

__all__ = ["Call", "Stats", "sparse_attention"]

_in_use: weakref.WeakSet[nn.Module] = weakref.WeakSet()


@contextlib.contextmanager
def sparse_attention(
    pipeline_or_transformer: Any, max_error: float = 0.05, *, dense_steps: int = 0, dense_layers: int = 0
) -> Iterator[Stats]:
    """Within it, each head of the video's self-attention keeps a relative error of `max_error`.

    The first `dense_steps` of each generation, and the first `dense_layers`, keep the model's own attention.
    """
    mode = SparseMode(check_max_error(max_error), check_count("dense_steps", dense_steps))
    dense_layers = check_count("dense_layers", dense_layers)
    with contextlib.ExitStack() as stack:
        for prefix, model in transformers_of(pipeline_or_transformer).items():
            if model in _in_use:
                raise RuntimeError(f"this {type(model).__name__} is already within sparse_attention")
            _in_use.add(model)
            stack.callback(_in_use.remove, model)
            stack.enter_context(model.register_forward_pre_hook(mode.start_pass, with_kwargs=True))
            for name in family_of(model).self_attentions(model)[dense_layers:]:
                layer, label = model.get_submodule(name), f"{prefix}.{name}"
                stack.enter_context(layer.register_forward_pre_hook(functools.partial(mode.enter, label)))
                stack.enter_context(layer.register_forward_hook(functools.partial(mode.leave, label)))
        stack.callback(mode.layouts.clear)
        with mode:
            yield mode.stats
