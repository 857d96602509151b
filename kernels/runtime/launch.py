"""Launches that are prepared once for a shape, so that a repeated call costs the host little."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
import triton
from torch import Tensor

from kcli.kernels.runtime import config
from kcli.kernels.runtime.compat import FUSED_MULTIPLY_ADD, direct_launcher, has_launch_hooks
from kcli.kernels.runtime.device import is_hopper_or_later

P = ParamSpec("P")
Prepared = TypeVar("Prepared")
Tensors = TypeVar("Tensors", bound=tuple[Tensor | None, ...])
Options = TypeVar("Options", bound=Hashable)

_CACHE_SIZE = 1024  # bounded, since every new length is a new entry
_SM_REGISTERS = 65536


def compiler_options(kernel_config: tuple[Any, ...] = ()) -> dict[str, Any]:
    """A launch's keywords for the compiler: those fields of the config, and what all kernels share."""
    names = "num_warps", "num_stages", "maxnreg"
    chosen = {name: getattr(kernel_config, name) for name in names if hasattr(kernel_config, name)}
    return chosen | FUSED_MULTIPLY_ADD


def specialised_options(warpgroups: int) -> dict[str, Any]:
    """`compiler_options` for a warp-specialised kernel, whose warpgroups start with equal registers."""
    return compiler_options() | {"num_warps": 4, "maxnreg": _SM_REGISTERS // (128 * warpgroups) // 8 * 8}


def pdl_options(device: torch.device) -> dict[str, bool]:
    """A launch's keywords for programmatic dependent launch, where the GPU has it."""
    return {"PDL": True, "launch_pdl": True} if is_hopper_or_later(device) else {"PDL": False}


def cache_by_sizes(prepare: Callable[P, Prepared]) -> Callable[P, Prepared]:
    """Cache a function that prepares launches from hashable arguments, such as shapes and strides."""

    @functools.lru_cache(maxsize=_CACHE_SIZE)
    def under(overrides: Hashable, *args: Any, **kwargs: Any) -> Prepared:
        return prepare(*args, **kwargs)

    @functools.wraps(prepare)
    def cached(*args: P.args, **kwargs: P.kwargs) -> Prepared:
        return under(config.overrides, *args, **kwargs)  # type: ignore[arg-type]

    return cached


def layouts_of(tensors: Sequence[Tensor | None]) -> list[Hashable]:
    # Contiguous tensors' strides differ only on axes of size 1, and a flag is quicker.
    return [
        None if t is None else (t.shape, t.is_contiguous() or t.stride(), t.dtype, t.device) for t in tensors
    ]


def packed_layouts_of(tensors: Sequence[Tensor]) -> list[Hashable]:
    """Without the size of axis 0. Slicing a tuple is quicker than slicing a shape."""
    return [((*t.shape,)[1:], t.stride(), t.dtype, t.device) for t in tensors]


def cache_by_layout(
    prepare: Callable[[Tensors, Options], Prepared],
    layouts: Callable[[Tensors], Iterable[Hashable]] = layouts_of,
) -> Callable[[Tensors, Options], Prepared]:
    """Cache a function that checks tensors and prepares launches, by their layouts and the options.

    A layout is a shape, strides, a dtype and a device. The result must not depend on values or addresses.
    """
    known: dict[object, Prepared] = {}

    def cached(tensors: Tensors, options: Options) -> Prepared:
        try:
            key = config.overrides, options, *layouts(tensors)
            return known[key]
        except (KeyError, AttributeError, TypeError):  # `prepare` names whatever is not a tensor
            pass
        prepared = prepare(tensors, options)
        if len(known) >= _CACHE_SIZE:
            known.clear()
        return known.setdefault(key, prepared)

    return cached


class Launch:
    """A kernel with its grid and every argument but the tensors, which come first in its signature.

    Triton inspects all arguments at each launch to pick a compiled variant. Here only the tensors can change
    that, so later calls go straight to the variant, unless a profiler has set Triton's launch hooks.
    A launch belongs to one device. The kernel sees fp8 tensors as bytes. An empty grid launches nothing.

    A kernel may take its tensors `packed` in one named tuple. `counts` may follow the tensors: integers that
    change from call to call, and on which the kernel does not specialise.
    """

    def __init__(
        self,
        kernel: triton.JITFunction,
        grid: tuple[int, ...],
        packed: Callable[..., Any] | None = None,
        /,
        **arguments: Any,
    ) -> None:
        self._packed = packed
        self._kernel, self._grid, self._arguments = kernel, (*grid, 1, 1)[:3], arguments
        self._values = [arguments[name] for name in kernel.arg_names if name in arguments]
        self._variants: dict[tuple[object, ...], Callable[[Sequence[Any]], None]] = {}

    def __call__(self, *tensors: Tensor | None, counts: tuple[int, ...] = ()) -> None:
        addresses: list[int | None] = []
        # What a variant is specialised on: each tensor's dtype, and whether it is 16-byte aligned.
        dtypes: list[torch.dtype | None] = []
        unaligned = 0
        for tensor in tensors:
            if tensor is None:
                addresses.append(None)
                dtypes.append(None)
            else:
                addresses.append(address := tensor.data_ptr())
                dtypes.append(tensor.dtype)
                if address % 16:
                    unaligned |= 1 << len(addresses)
        key, hooked = (unaligned, *dtypes), has_launch_hooks(self._kernel)
        if not hooked and (variant := self._variants.get(key)):
            variant((tuple(addresses), *counts) if self._packed else (*addresses, *counts))
        elif all(self._grid):
            tensors = tuple(t if t is None or t.itemsize > 1 else t.view(torch.uint8) for t in tensors)
            first = (self._packed(*tensors),) if self._packed else tensors
            compiled = self._kernel[self._grid](*first, *counts, **self._arguments)
            # The interpreter returns None, and a profiler may get an instrumented variant.
            if compiled and not hooked:
                self._variants[key] = direct_launcher(compiled, self._grid, self._values)
