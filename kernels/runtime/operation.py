"""Kernels that write into their arguments, as operations that `torch.compile` can put in its graphs.

Inductor (torch 2.11 and 2.16) silently misplaces what an operation writes into a slice, if the slice's offset
is symbolic or it was taken outside the graph. Dynamo cannot see offsets, so each operation has two
layers. The outer one is traced after Dynamo, and keeps such slices away from the opaque inner one.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from kcli.kernels.runtime.compat import base_of, is_traced, may_need_gradient
from kcli.kernels.runtime.gradients import no_backward, refuse_gradient

P = ParamSpec("P")
Result = TypeVar("Result")


def _is_traced_slice(argument: Any) -> bool:
    if not is_traced(argument):
        return False
    offset = argument.storage_offset()
    return not isinstance(offset, int) or offset != 0


def _fix_offset(name: str, cache: Tensor) -> None:
    base = base_of(cache)
    if base is cache or base.storage_offset() != 0:
        raise ValueError(
            f"{name} is a slice that was taken outside the compiled function, which torch.compile would "
            "corrupt. Pass the whole tensor and slice it inside, or give each cache a tensor of its own"
        )
    int(cache.storage_offset())  # compiles for this offset alone


def operation(
    name: str, *outputs: str, caches: tuple[str, ...] = ()
) -> Callable[[Callable[P, None]], Callable[P, None]]:
    """Register `torch.ops.kcli.<name>`, which fills `outputs`, writes parts of `caches`, and has no gradient.

    Autograd learns of the writes, and a backward pass through them raises. Pass tensors by position.
    Eager calls skip the operation's dispatch, which costs more than a launch.
    """

    def register(function: Callable[P, None]) -> Callable[P, None]:
        inner = torch.library.custom_op(f"kcli::_{name}", function, mutates_args=outputs + caches)
        names = list(inspect.signature(function).parameters)

        output_positions, cache_positions = ([names.index(n) for n in group] for group in (outputs, caches))
        written_positions = output_positions + cache_positions

        def refuse(values: Sequence[Any]) -> None:
            written = (
                [values[position] for position in group] for group in (output_positions, cache_positions)
            )
            read = [value for position, value in enumerate(values) if position not in written_positions]
            refuse_gradient(no_backward(name), read, *written)

        def outer(*values: Any) -> None:
            arguments = dict(zip(names, values, strict=False))
            for cache in caches:
                if _is_traced_slice(arguments[cache]):
                    _fix_offset(cache, arguments[cache])
            copies = {n: torch.empty_like(arguments[n]) for n in outputs if _is_traced_slice(arguments[n])}
            with torch.no_grad():
                inner(**arguments | copies)
                for output, copy in copies.items():
                    arguments[output].copy_(copy)
            refuse(values)

        schema = torch.library.infer_schema(function, mutates_args=outputs + caches)
        torch.library.define(f"kcli::{name}", schema)
        torch.library.impl(f"kcli::{name}", "CompositeImplicitAutograd", outer)
        registered = getattr(torch.ops.kcli, name).default

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> None:
            if torch.compiler.is_compiling():
                registered(*args, **kwargs)
                return
            if may_need_gradient(args):
                refuse(args)  # first, since autograd may refuse the write
            function(*args, **kwargs)
            written: list[Any] = [args[at] for at in written_positions if args[at] is not None]
            increment_version(written)

        return call

    return register


def outside_graphs(function: Callable[P, Result]) -> Callable[P, Result]:
    """For a call that is no registered operation: `torch.compile` breaks its graph, and runs it eagerly."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Result:
        # Not as a decorator, which would take seconds to import Dynamo.
        run = torch.compiler.disable(function) if torch.compiler.is_compiling() else function
        result: Result = run(*args, **kwargs)
        return result

    return call
