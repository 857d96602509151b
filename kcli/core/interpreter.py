"""Making Triton's interpreter as strict as a GPU, through its private parts.

Triton is imported inside the functions, since the toolkit must first choose whether to interpret.
"""

import dataclasses
import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from torch import Tensor

from kcli.api import Wrong
from kcli.core.compat import tree_leaves
from kcli.core.errors import root_cause

OnLaunch = Callable[[Any, Sequence[Any], Mapping[str, Any]], None]
"""Told each kernel that ran, and its arguments."""

_TF32_BITS = np.uint32(0xFFFFE000)


@contextmanager
def failing(error: Exception) -> Iterator[None]:
    """Inside it, an interpreted launch raises `error`. The interpreter calls no global launch hook."""
    with (
        mock.patch("triton.runtime.interpreter.InterpretedFunction.run", side_effect=error),
        mock.patch("triton.runtime.autotuner.Autotuner.run", side_effect=error),
    ):
        yield


@contextmanager
def quick() -> Iterator[None]:
    """Without work that changes no result, and takes more than half the time."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpretedFunction, _get_np_dtype, interpreter_builder

    patch_and_call, describe_block = InterpretedFunction.__call__, tl.block_type.__init__
    numpy_dtypes: dict[str, Any] = {}
    blocks: dict[tuple[object, ...], dict[str, Any]] = {}

    # Every operation makes these two anew, several times.
    def numpy_dtype(kind: Any) -> Any:
        if (name := kind.scalar.name) not in numpy_dtypes:
            numpy_dtypes[name] = _get_np_dtype(kind)
        return numpy_dtypes[name]

    def block_type(self: Any, element: Any, shape: Any) -> None:
        key = (element.name, *(getattr(side, "value", side) for side in shape))
        if not all(type(side) is int for side in key[1:]):
            describe_block(self, element, shape)  # which refuses it
        elif key in blocks:
            vars(self).update(blocks[key], element_ty=element)
        else:
            describe_block(self, element, shape)
            blocks[key] = dict(vars(self))

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.fn.__globals__.get("tl") is tl:  # which the launch has patched already
            return self.rewrite()(*args, **kwargs)
        return patch_and_call(self, *args, **kwargs)

    # Each integer operation computes an overflow check, and then drops it.
    options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
    with (
        mock.patch.object(interpreter_builder, "options", options),
        mock.patch.object(InterpretedFunction, "__call__", call),
        mock.patch("triton.runtime.interpreter._get_np_dtype", numpy_dtype),
        mock.patch.object(tl.block_type, "__init__", block_type),
    ):
        yield


@contextmanager
def strict(on_launch: OnLaunch | None = None) -> Iterator[None]:
    """An access outside a launch's tensors raises `Wrong` before it happens, and TF32 drops its bits."""
    from triton.runtime import interpreter

    builder, bounds = interpreter.interpreter_builder, _Bounds()
    run, to_host = interpreter.InterpretedFunction.run, interpreter.GridExecutor._init_args_hst

    def launch(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        try:
            run(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        except interpreter.InterpreterError as error:
            if isinstance(cause := root_cause(error), Wrong):
                raise cause from None
            raise
        if on_launch:
            on_launch(kernel, args, kwargs)

    def note_tensors(executor: Any, *given: Any) -> Any:
        args, kwargs = to_host(executor, *given)
        bounds.begin(dict(zip(executor.arg_names, args, strict=False)) | kwargs)
        return args, kwargs

    def dot(a: Any, b: Any, acc: Any, precision: Any, *rest: Any, exact: Any = builder.create_dot) -> Any:
        if precision.name == "TF32" and a.data.dtype == np.float32:
            a, b = (type(x)((x.data.view(np.uint32) & _TF32_BITS).view(np.float32), x.dtype) for x in (a, b))
        return exact(a, b, acc, precision, *rest)

    memory = interpreter._interpreter
    checks: list[tuple[Any, str, Callable[..., None]]] = [
        (memory, "load", lambda at, mask, other, dtype: bounds.check("load", at, mask, other)),
        (memory, "store", lambda at, values, mask: bounds.check("store", at, mask, values)),
        (memory, "atomic_rmw", lambda op, at, values, mask, *_: bounds.check("atomic", at, mask, values)),
        (memory, "atomic_cas", lambda at, old, values, *_: bounds.check("atomic", at, True, values)),
        (builder, "create_int_to_ptr", lambda *_: bounds.give_up()),
    ]
    with ExitStack() as patches:
        patches.enter_context(quick())
        for owner, name, check in checks:
            patches.enter_context(mock.patch.object(owner, name, _preceded(getattr(owner, name), check)))
        patches.enter_context(mock.patch.object(builder, "create_dot", dot))
        patches.enter_context(mock.patch.object(interpreter.GridExecutor, "_init_args_hst", note_tensors))
        patches.enter_context(mock.patch.object(interpreter.InterpretedFunction, "run", launch))
        yield


def _preceded(function: Callable[..., Any], check: Callable[..., None]) -> Callable[..., Any]:
    def checked(*args: Any) -> Any:
        check(*args)
        return function(*args)

    return checked


class _Bounds:
    """The memory of a launch's tensors. A view counts with all of its storage."""

    def __init__(self) -> None:
        self.give_up()

    def give_up(self) -> None:
        """A kernel that makes pointers from integers may reach tensors that it was not given."""
        self._names: list[str] = []

    def begin(self, arguments: Mapping[str, Any]) -> None:
        spans = {}
        for name, value in arguments.items():
            for leaf in tree_leaves(value):
                # A descriptor or a reinterpreted tensor has its tensor as `base`.
                if isinstance(tensor := getattr(leaf, "base", leaf), Tensor):
                    storage = tensor.untyped_storage()
                    spans[storage.data_ptr()] = storage.data_ptr() + len(storage), name
        self._starts = np.array(sorted(spans), np.int64)
        self._ends = np.array([spans[start][0] for start in sorted(spans)], np.int64)
        self._names = [spans[start][1] for start in sorted(spans)]

    def check(self, access: str, addresses: Any, mask: Any, values: Any) -> None:
        if not self._names:
            return
        addresses = addresses.view(np.int64)
        owners = self._starts.searchsorted(addresses, "right") - 1
        outside = ((owners < 0) | (addresses + values.itemsize > self._ends[owners])) & mask
        if outside.any():
            address = addresses[outside.astype(bool)].flat[0]
            gaps = np.maximum(self._starts - address, address + values.itemsize - self._ends)
            nearest = gaps.argmin()
            side = "before the start" if address < self._starts[nearest] else "past the end"
            raise Wrong(
                f"the {access} at {_kernel_line()} is outside the kernel's tensors: "
                f"{-(-gaps[nearest] // values.itemsize):,} element(s) {side} of {self._names[nearest]}"
            )


def _kernel_line() -> str:
    import triton

    library = Path(inspect.getfile(triton)).parent
    frames = reversed(traceback.extract_stack())
    frame = next(f for f in frames if f.filename != __file__ and library not in Path(f.filename).parents)
    return f"{Path(frame.filename).name}:{frame.lineno}"
