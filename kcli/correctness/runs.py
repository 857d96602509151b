"""Calling a provider once, under conditions that show what it leaves unwritten, overwrites or assumes."""

import gc
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from torch import Tensor

from kcli.api import Inputs, Wrong
from kcli.core.providers import LoadedProvider
from kcli.core.statuses import OWN_ROLES
from kcli.correctness import calls, tensors
from kcli.correctness.answers import Answers
from kcli.correctness.calls import Results

_LARGE_BYTES = 1 << 28


class Conditions(NamedTuple):
    when: str = ""
    """For a complaint. It is empty for the first run."""
    lay_out: Callable[[Tensor], Tensor] | None = None
    """Gives the incoming gradients other strides."""
    whole: bool = False
    """Gradients come in outside the part too."""
    around: Callable[[], AbstractContextManager[object]] = nullcontext
    """Wraps what would be timed: the call, and then its backward pass."""


def run(answers: Answers, provider: LoadedProvider, inputs: Inputs, conditions: Conditions) -> Results:
    """Copies of the provider's results. `inputs` must equal those of `answers`, and are left so."""
    stage, again = answers.stage, bool(conditions.when)
    given, originals = tensors.tensors_in(inputs), tensors.tensors_in(answers.inputs)
    buffers = calls.buffers_in(stage, inputs)
    read_addresses = {t.data_ptr() for name, t in given.items() if name not in buffers}
    for buffer in buffers.values():
        if buffer.data_ptr() not in read_addresses:
            tensors.poison(buffer, again)

    leaves = calls.make_leaves(stage, inputs)
    call = provider.bind(inputs | leaves)
    # Peers are left as they are: under a dispatch mode, torch.compile would run eagerly.
    poisoning = provider.role in OWN_ROLES and not provider.spec.compile
    with tensors.PoisonedAllocations(again) if poisoning else nullcontext():
        with conditions.around():
            returned = call()
        results = calls.name_outputs(stage, inputs, provider.finished(returned, inputs))
        if answers.backward:
            results |= _backward(answers, results, leaves, conditions)

    copies = {name: result.detach().clone() for name, result in results.items()}
    for result in results.values():
        if not tensors.shares_memory(result, given):
            tensors.poison(result.detach())  # so that a result kept and returned again shows
    for name, buffer in buffers.items():
        buffer.copy_(answers.inputs[name])
    for name, tensor in given.items():
        if not tensors.is_unchanged(tensor, originals[name]):
            raise Wrong(f"wrote around {name}" if name in buffers else f"changed its input {name}")
    # An import or a compile inside the call leaves cycles that hold its frames, and so all their tensors.
    if sum(result.nbytes for result in copies.values()) >= _LARGE_BYTES:
        gc.collect()
    return copies


def _backward(answers: Answers, outputs: Results, leaves: Results, conditions: Conditions) -> Results:
    drawn, index = (
        (answers.whole_incoming(outputs), {}) if conditions.whole else (answers.incoming, answers.index)
    )
    incoming = {}
    for name, gradient in drawn.items():
        checked_piece(answers, name, outputs)
        zeros = outputs[name].new_zeros(()).expand(outputs[name].shape)
        incoming[name] = (conditions.lay_out or Tensor.contiguous)(zeros)
        incoming[name][index.get(name, ...)] = gradient
    with conditions.around():
        gradients = calls.take_gradients(outputs, leaves, incoming)
    for name, gradient in drawn.items():
        if not tensors.equal_bits(incoming[name][index.get(name, ...)], gradient):
            raise Wrong(f"changed the incoming gradient of {name}")
    return gradients


def checked_piece(answers: Answers, name: str, results: Results) -> Tensor:
    """The part of a result that the truth covers, once its shape and dtype are known to be right."""
    if name not in results:
        raise Wrong(f"{name} is missing")
    piece = results[name][answers.index.get(name, ...)]
    like = calls.buffers_in(answers.stage, answers.inputs).get(name, answers.yardstick[name])
    found = f"{piece.dtype} {list(piece.shape)} on {piece.device}"
    needed = f"{like.dtype} {list(answers.truth[name].shape)} on {like.device}"
    if found != needed:
        raise Wrong(f"{name} is {found}, but must be {needed}")
    return piece
