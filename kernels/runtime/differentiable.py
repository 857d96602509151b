"""A kernel with a backward pass, as a registered operation and as an `autograd.Function`.

`torch.compile` needs the operation. Eager calls use the function: dispatch costs more than a launch.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kcli.kernels.runtime.compat import flatten
from kcli.kernels.runtime.gradients import refuse_gradient

Forward = Callable[..., tuple[Tensor, Tensor]]
"""Returns the output, and the statistics that the backward pass needs."""
Backward = Callable[..., list[Tensor]]
Gradients = tuple[Tensor | None, ...]


def differentiable(
    name: str,
    forward: Forward,
    backward: Backward,
    *,
    forward_shapes: Forward,
    backward_shapes: Backward,
    save: Callable[[Any, tuple[Any, ...], Tensor], None],
    gradients: Callable[[Backward, Any, Tensor], Gradients],
) -> Callable[..., Tensor]:
    """Register `torch.ops.kcli.<name>` and `<name>_backward`. The result takes `forward`'s arguments.

    `save(ctx, inputs, stats)` keeps what `gradients(backward, ctx, grad_out)` needs to call the pass that it
    is given, and to return a gradient or None for each input.
    """
    forward_op = torch.library.custom_op(f"kcli::{name}", forward, mutates_args=())
    backward_op = torch.library.custom_op(f"kcli::{name}_backward", backward, mutates_args=())
    forward_op.register_fake(forward_shapes)
    backward_op.register_fake(backward_shapes)

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.mark_non_differentiable(output[1])
        save(ctx, inputs, output[1])

    def first_order(run: Backward, ctx: Any, grad_out: Tensor) -> Gradients:
        if not torch.is_grad_enabled():
            return gradients(run, ctx, grad_out)
        # `create_graph`: the gradients depend on the inputs too, also where `grad_out` is a constant.
        sources: list[Any] = []

        def recorded(*arguments: Any) -> list[Tensor]:
            sources.extend(flatten(arguments))
            with torch.no_grad():
                return run(*arguments)

        grads = gradients(recorded, ctx, grad_out)
        reason = f"{name} has no second derivative, as a gradient penalty needs: use kcli.references.{name}"
        refuse_gradient(reason, sources, grads)
        return grads

    forward_op.register_autograd(
        lambda ctx, grad_out, _: first_order(backward_op, ctx, grad_out), setup_context=setup_context
    )

    class Eager(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Tensor:
            out, stats = forward(*inputs)
            save(ctx, inputs, stats)
            return out

        @staticmethod
        def backward(ctx: Any, grad_out: Tensor) -> Gradients:
            return first_order(backward, ctx, grad_out)

    def call(*inputs: Any) -> Tensor:
        out: Tensor = forward_op(*inputs)[0] if torch.compiler.is_compiling() else Eager.apply(*inputs)
        return out

    return call
