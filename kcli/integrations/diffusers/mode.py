"""Replacing the self-attention layers' calls of SDPA. diffusers takes no attention backend from outside.

Hooks tell which layer runs, and a torch function mode catches its call. They keep state, so torch.compile
must not trace them.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from kcli.integrations.diffusers.layouts import Layouts
from kcli.integrations.diffusers.models import family_of
from kcli.integrations.diffusers.stats import Call, Stats
from kcli.kernels import reblock, video_attention
from kcli.kernels.video.budget.function import can_be_sparse
from kcli.kernels.video.budget.search import Order

_eagerly: Callable[[Callable[..., Any]], Callable[..., Any]] = torch.compiler.disable


class SparseMode(TorchFunctionMode):
    def __init__(self, max_error: float, dense_steps: int) -> None:
        super().__init__()
        self.max_error, self.dense_steps = max_error, dense_steps
        self.stats, self.layouts = Stats(), Layouts()
        self.step, self.timestep = 0, -math.inf
        self.batch = 0
        self.grid: tuple[int, ...] = ()
        self.text: str | None = None
        self.layer: str | None = None
        self.caught: set[str] = set()

    @_eagerly
    def start_pass(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Guidance makes two passes at one timestep. Timesteps fall, until another video starts."""
        given = inspect.signature(type(model).forward).bind(model, *args, **kwargs).arguments
        family, latents = family_of(model), given["hidden_states"]
        timestep, grid = float(torch.as_tensor(given["timestep"]).max()), family.grid(model, latents)
        self.step = 0 if timestep > self.timestep else self.step + (timestep < self.timestep)
        if timestep > self.timestep or (len(latents), grid) != (self.batch, self.grid):
            self.layouts.clear()
        self.layouts.drop_stale(self.step)
        self.timestep, self.batch, self.grid, self.text = timestep, len(latents), grid, family.text

    @_eagerly
    def enter(self, layer: str, *_: Any) -> None:
        self.layer = layer

    @_eagerly
    def leave(self, layer: str, *_: Any) -> None:
        """Only the first call must attend: diffusers' caches skip later ones."""
        self.layer = None
        if layer not in self.caught:
            raise RuntimeError(
                f"{layer} did not call PyTorch's scaled_dot_product_attention, which kcli replaces. Use the "
                "attention backend 'native', and call the model in the thread that entered sparse_attention"
            )

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.scaled_dot_product_attention:
            return self._catch(*args, **kwargs or {})
        return func(*args, **kwargs or {})

    @_eagerly
    def _catch(self, *args: Any, **kwargs: Any) -> Tensor:
        layer, self.layer = self.layer, None
        if layer is not None:
            self.caught.add(layer)
            if self.step >= self.dense_steps:
                return self._attend(layer, *args, **kwargs)
        return F.scaled_dot_product_attention(*args, **kwargs)

    def _attend(
        self,
        layer: str,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in (query, key, value))
        text_len = q.shape[1] - math.prod(self.grid)
        if k.shape[1] != q.shape[1] or text_len < 0 or (text_len and not self.text):
            raise ValueError(
                f"{layer} has {q.shape[1]} queries and {k.shape[1]} keys for the grid {self.grid}"
            )
        if dropout_p or is_causal:
            raise ValueError(f"{layer} asks for dropout or a causal mask, which sparse attention lacks")
        start = text_len if self.text == "before" else 0
        order = kept = self.layouts.get(layer)
        if order is None and can_be_sparse(self.grid, self.max_error):
            perm = reblock(q, k, self.grid, layout_reuse="q_from_k", video_start=start).k_perm
            order = Order(perm, perm)
        out, stats = video_attention(
            q,
            k,
            v,
            self.grid,
            max_error=self.max_error,
            video_start=start,
            key_lens=self._key_lens(layer, attn_mask, k),
            scale=scale,
            return_stats=True,
            layout=order,
        )
        if order is not None:
            self.layouts.put(layer, order, self.step, stats.density)
        self.stats.calls.append(Call(self.step, layer, kept is not None, *stats))
        heads_first: Tensor = out.transpose(1, 2)
        return heads_first

    def _key_lens(self, layer: str, mask: Tensor | None, k: Tensor) -> Tensor | None:
        """A model with text after its video builds the mask from the prompts' lengths."""
        if mask is None:
            return None
        if self.text != "after" or mask.dtype != torch.bool or mask.shape != (len(k), 1, 1, k.shape[1]):
            raise ValueError(
                f"{layer} has a mask of {mask.dtype} {list(mask.shape)}, but only text may be padded"
            )
        return mask.sum((1, 2, 3))
