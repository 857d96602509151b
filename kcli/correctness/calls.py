"""Calling a stage's functions: drawing inputs, naming what comes back, and taking gradients."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from kcli.api import Inputs, Stage, Wrong
from kcli.core.errors import InputError, one_line
from kcli.core.machine import is_out_of_memory
from kcli.core.providers import LoadedProvider
from kcli.core.statuses import MODES
from kcli.correctness.tensors import with_entries_apart, with_rows_apart

Results = dict[str, Tensor]
"""Outputs by name, and gradients under `gradient_name`."""


def modes_of(stage: Stage[Any]) -> tuple[str, ...]:
    return MODES if stage.gradients else MODES[:1]


def gradient_name(input_name: str) -> str:
    return f"{input_name}.grad"


def draw_inputs(stage: Stage[Any], case: Any, device: torch.device, seed: int) -> Inputs:
    torch.manual_seed(seed)
    try:
        inputs = stage.inputs(case, device)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise InputError(f"the plugin cannot make this case's inputs: {one_line(error)}") from error
    for name in (*stage.outputs, *stage.gradients):
        if not isinstance(value := inputs.get(name), Tensor | None):
            raise InputError(
                f"the plugin's input {name} is a {type(value).__name__}, "
                "but a buffer, or an input with a gradient, must be one tensor"
            )
    return inputs


def without_buffers(stage: Stage[Any], inputs: Inputs) -> Inputs:
    return {name: value for name, value in inputs.items() if name not in stage.outputs}


def buffers_in(stage: Stage[Any], inputs: Inputs) -> Results:
    return {name: inputs[name] for name in stage.outputs if inputs.get(name) is not None}


def make_leaves(stage: Stage[Any], inputs: Inputs) -> dict[str, Tensor]:
    """The differentiable inputs as new leaves over the same memory."""
    names = [name for name in stage.gradients if inputs.get(name) is not None]
    return {name: inputs[name].detach().requires_grad_() for name in names}


def name_outputs(stage: Stage[Any], inputs: Inputs, returned: Any) -> Results:
    if isinstance(returned, Tensor):
        returned = (returned,)
    if isinstance(returned, tuple | list):
        returned = dict(zip(stage.outputs, returned, strict=False))
    elif not isinstance(returned, Mapping):
        returned = {name: getattr(returned, name, None) for name in stage.outputs}
    found = {**returned, **buffers_in(stage, inputs)}
    return {name: found[name] for name in stage.outputs if isinstance(found.get(name), Tensor)}


def name_answers(stage: Stage[Any], returned: Any) -> Results:
    """`name_outputs` for the reference, none of whose tensors may go unused."""
    outputs = name_outputs(stage, {}, returned)
    by_key = dict(enumerate(returned)) if isinstance(returned, tuple | list) else returned
    for key, value in by_key.items() if isinstance(by_key, Mapping) else ():
        if isinstance(value, Tensor) and key not in outputs and key not in range(len(stage.outputs)):
            stray = f"a tensor at position {key}" if isinstance(key, int) else repr(key)
            raise InputError(
                f"the reference returns {stray}, which outputs={tuple(stage.outputs)} does not name"
            )
    if not outputs:
        raise InputError(f"the reference returns none of outputs={tuple(stage.outputs)}")
    return outputs


def random_incoming(outputs: Results, seed: int) -> Results:
    """A gradient for each differentiable output."""
    torch.manual_seed(seed)
    return {name: torch.randn_like(output) for name, output in outputs.items() if output.requires_grad}


def take_gradients(outputs: Results, leaves: Mapping[str, Tensor], incoming: Results) -> Results:
    for name in incoming:
        if not outputs[name].requires_grad:
            raise Wrong(f"{name} has no backward pass")
    gradients = torch.autograd.grad(
        [outputs[name] for name in incoming],
        list(leaves.values()),
        list(incoming.values()),
        materialize_grads=True,
    )
    return dict(zip(map(gradient_name, leaves), gradients, strict=True))


def one_pass(
    stage: Stage[Any],
    provider: LoadedProvider,
    inputs: Inputs,
    backward: bool,
    as_checked: bool = False,
) -> None:
    """Call the provider, and its backward pass if asked, for what it does and not for its results.

    `as_checked` repeats that with each layout of the incoming gradients that a check uses.
    """
    layouts: list[Callable[[Tensor], Tensor]] = [Tensor.contiguous, with_rows_apart, with_entries_apart]
    for lay_out in layouts if backward and as_checked else layouts[:1]:
        leaves = make_leaves(stage, inputs)
        returned = provider.bind(inputs | leaves)()
        if backward:
            outputs = name_outputs(stage, inputs, provider.finished(returned, inputs))
            take_gradients(
                outputs, leaves, {name: lay_out(g) for name, g in random_incoming(outputs, 0).items()}
            )
