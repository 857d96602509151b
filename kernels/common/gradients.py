"""Making a backward pass fail where a kernel has no gradient. Autograd cannot see what a kernel does."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import CreationMeta, _get_creation_meta, _set_creation_meta
from torch.autograd import forward_ad
from torch.utils.weak import WeakIdKeyDictionary

_MARK = "kcli: refuses a gradient"

# A cache that `unbind`, a loop or no_grad made as a view has its link here, under its base. If the base
# required a gradient, autograd would refuse every other such view, like the next layer's cache.
_cache_links = WeakIdKeyDictionary()


def no_backward(name: str) -> str:
    return (
        f"{name} has no backward pass, so no gradient can reach its inputs: "
        "call it under torch.no_grad(), or detach them, if they need none"
    )


def may_need_gradient(arguments: Sequence[Any]) -> bool:
    """A quick test, for eager calls."""
    if torch.is_grad_enabled() and (_cache_links.data or torch._C._any_requires_grad(*arguments)):
        return True
    return forward_ad._current_level >= 0


def refuse_gradient(
    reason: str, sources: Sequence[Any], results: Iterable[Any], caches: Iterable[Any] = ()
) -> None:
    """Tell autograd that `results`, and parts of `caches`, come from `sources`; going back raises `reason`.

    To autograd this is an in-place change, though it writes nothing. What is not a tensor is skipped.
    """
    eager = not torch.compiler.is_compiling()
    if eager and not may_need_gradient(sources):
        return
    sources, results, caches = _tensors(sources), _tensors(results), _tensors(caches)
    if eager and any(forward_ad.unpack_dual(source).tangent is not None for source in sources):
        raise NotImplementedError(reason)
    if eager and results:
        sources += [_cache_links[_base(source)] for source in sources if _base(source) in _cache_links]
    tracked = [source for source in sources if source.requires_grad]
    if not tracked or not torch.is_grad_enabled():
        return
    link = _Link.apply(reason, *tracked)
    for tensor in results:
        (_attach_once if eager else _attach)(tensor, link)
    for cache in caches:
        if not eager:
            _attach(cache, link)
        elif cache._base is None or cache.requires_grad or _get_creation_meta(cache) == CreationMeta.DEFAULT:
            _attach_once(cache, link)
        else:
            _cache_links[cache._base] = link


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor) and value.is_floating_point()]


def _base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def _attach(tensor: Tensor, link: Tensor) -> None:
    nothing = tensor[None][:0]
    nothing.copy_(link.view(nothing.shape))


def _attach_once(tensor: Tensor, link: Tensor) -> None:
    """A link for every step would keep all their graphs alive. The first one raises just as well."""
    base = _base(tensor)
    if base is not tensor:
        _set_creation_meta(tensor, CreationMeta.DEFAULT)  # or autograd refuses a view from `unbind`
    if _MARK not in getattr(base.grad_fn, "metadata", ()):
        _attach(tensor, link)
        node: Any = base.grad_fn
        node.metadata[_MARK] = True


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
