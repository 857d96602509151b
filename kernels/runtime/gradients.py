"""Making a backward pass fail where a kernel has no gradient. Autograd cannot see what a kernel does."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from kcli.kernels.runtime.compat import base_of, may_need_gradient
from kcli.kernels.runtime.views import keep_views_usable


def no_backward(name: str) -> str:
    return (
        f"{name} has no backward pass, so no gradient can reach its inputs: "
        "call it under torch.no_grad(), or detach them, if they need none"
    )


def refuse_gradient(
    reason: str, sources: Sequence[Any], results: Sequence[Any], caches: Sequence[Any] = ()
) -> None:
    """Tell autograd that `results`, and parts of `caches`, come from `sources`. Backward raises `reason`.

    To autograd this is an in-place change, though it writes nothing. What is not a tensor is skipped.
    """
    eager = not torch.compiler.is_compiling()
    if eager and not may_need_gradient([*sources, *results, *caches]):
        return
    sources, results, caches = _tensors(sources), _tensors(results), _tensors(caches)
    tensors = sources + results + caches
    if eager and any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise NotImplementedError(reason)
    if not torch.is_grad_enabled() or not any(tensor.requires_grad for tensor in tensors):
        return
    if not sources:  # bad input, which the caller goes on to name
        return
    if eager:
        for tensor in results + caches:
            keep_views_usable(tensor, tensors)
    link = _Link.apply(reason, *sources)
    if eager and link.requires_grad:
        results = [_drop_overwritten_history(result) for result in results]
    if histories := [tensor for tensor in results + caches if tensor.requires_grad]:
        link = _Link.apply(reason, link, *histories)
    for tensor in results + caches:
        nothing = tensor[None][:0]
        nothing.copy_(link.view(nothing.shape))


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor) and value.is_floating_point()]


def _drop_overwritten_history(result: Tensor) -> Tensor:
    """Otherwise, a buffer that every step overwrites would keep all the steps' graphs alive."""
    base = base_of(result)
    return base.detach_() if not base.is_leaf and result.numel() == base.numel() else result


# An operation, so that torch.compile can trace the backward pass, and it raises only when that runs.
@torch.library.custom_op("kcli::refuse_gradient", mutates_args=())
def _raise(grad: Tensor, reason: str) -> Tensor:
    raise NotImplementedError(reason)


_raise.register_fake(lambda grad, reason: grad.new_empty(()))


class _Link(torch.autograd.Function):
    """An empty tensor that depends on the sources."""

    @staticmethod
    def forward(ctx: Any, reason: str, *sources: Tensor) -> Tensor:
        ctx.reason, ctx.layouts = reason, [(source.shape, source.dtype) for source in sources]
        return sources[0].new_empty(0, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        never = _raise(grad, ctx.reason)
        return None, *(never.to(dtype).expand(shape) for shape, dtype in ctx.layouts)
