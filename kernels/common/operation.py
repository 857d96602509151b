"""Kernels that write into their arguments, as operations that `torch.compile` can put in its graphs."""

import functools
from collections.abc import Callable
from typing import ParamSpec

import torch

P = ParamSpec("P")


def operation(name: str, *written: str) -> Callable[[Callable[P, None]], Callable[P, None]]:
    """Register `torch.ops.kcli.<name>`, which has no backward pass.

    Eager calls skip its dispatch, which costs more than a launch.
    """

    def register(function: Callable[P, None]) -> Callable[P, None]:
        registered = torch.library.custom_op(f"kcli::{name}", function, mutates_args=written)

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> None:
            if torch.compiler.is_compiling():
                with torch.no_grad():
                    registered(*args, **kwargs)
            else:
                function(*args, **kwargs)

        return call

    return register
