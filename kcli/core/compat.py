"""The toolkit's use of private parts of torch and Triton.

The kernels keep theirs in `kcli.kernels.runtime.compat`. Importing that imports Triton, which the toolkit
must not do until it has chosen between the GPU and the interpreter.
"""

import functools
import importlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Self

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kcli.core.errors import InputError

__all__ = [
    "INDUCTOR",
    "UNINITIALISED",
    "AfterEachOperation",
    "check_interpreter",
    "forget_autotuning",
    "full_precision",
    "load_dynamo",
    "spin_gpu",
    "tree_leaves",
]

INDUCTOR = "torch._inductor.compile_fx"  # the module whose import takes seconds
_aten = torch.ops.aten
UNINITIALISED = (_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided)


class AfterEachOperation(TorchDispatchMode):
    def after(self, operation: Any, result: Any) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        super().__enter__()
        return self

    def __torch_dispatch__(
        self,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        self.after(func, result := func(*args, **(kwargs or {})))
        return result


def spin_gpu(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def load_dynamo() -> None:
    """A dispatch mode imports it on first use, which takes seconds."""
    importlib.import_module("torch._dynamo")


def forget_autotuning() -> None:
    """Inductor times its kernels' configs, and stores the winners. On a busy GPU it would pick poor ones."""
    from torch._inductor.runtime.autotune_cache import AutotuneCache

    # Under its own name, since Inductor's cache pickles the method.
    skip: Any = functools.wraps(AutotuneCache.save)(lambda *args, **kwargs: None)
    AutotuneCache.save = skip  # type: ignore[method-assign]


def check_interpreter() -> None:
    from kcli.kernels.runtime.compat import why_interpreter_fails

    if reason := why_interpreter_fails():
        raise InputError(reason)


@contextmanager
def full_precision() -> Iterator[None]:
    """Whatever the process has set, products and convolutions keep all the bits of their dtype."""
    cuda, cudnn, cpu = torch.backends.cuda, torch.backends.cudnn, torch.backends.mkldnn
    operations: list[Any] = [cuda.matmul, cudnn.conv, cudnn.rnn, cpu.matmul, cpu.conv, cpu.rnn]  # type: ignore[attr-defined]
    with ExitStack() as undo:
        for operation in operations:
            undo.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
        # The older switch must agree with the newer ones, or reading it raises.
        with suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for operation in operations:
            operation.fp32_precision = "ieee"
        undo.callback(setattr, cuda.matmul, "allow_fp16_accumulation", cuda.matmul.allow_fp16_accumulation)
        cuda.matmul.allow_fp16_accumulation = False
        yield
