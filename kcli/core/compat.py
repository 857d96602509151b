"""The toolkit's use of private parts of torch and Triton.

The kernels keep theirs in `kcli.kernels.runtime.compat`. Importing that imports Triton, which the toolkit
must not do until it has chosen between the GPU and the interpreter.
"""

import importlib
from contextlib import AbstractContextManager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kcli.core.errors import InputError

__all__ = [
    "TorchDispatchMode",
    "check_interpreter",
    "failing_interpreter",
    "load_dynamo",
    "spin_gpu",
    "tree_leaves",
]


def spin_gpu(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def load_dynamo() -> None:
    """A dispatch mode imports it on first use, which takes seconds."""
    importlib.import_module("torch._dynamo")


def failing_interpreter(error: Exception) -> AbstractContextManager[object]:
    """Inside it, an interpreted launch raises `error`. The interpreter calls no global launch hook."""
    return mock.patch("triton.runtime.interpreter.InterpretedFunction.run", side_effect=error)


def check_interpreter() -> None:
    from kcli.kernels.runtime.compat import why_interpreter_fails

    if reason := why_interpreter_fails():
        raise InputError(reason)
