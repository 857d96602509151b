"""Wrong kernels, each a right one with a single fault."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kcli.api import Provider
from kcli.core.providers import LoadedProvider, load_providers
from kcli.correctness import calls, tensors
from kcli.correctness.calls import Results
from kcli.correctness.trial import Trial

Fault = Callable[[Tensor, Tensor, Tensor], object]
"""Fills an output buffer, given the right value and the one that belongs to other inputs."""


def _unwritten_last_row(buffer: Tensor, value: Tensor, stale: Tensor) -> None:
    last_row = (-1,) * min(buffer.ndim, max(buffer.ndim - 1, 1))
    before = buffer[last_row].clone()
    buffer.copy_(value)
    buffer[last_row] = before


def _as_tf32(value: Tensor) -> Tensor:
    return (value.view(torch.int32) & -0x2000).view(torch.float32)


SCALE_FAULT, TF32_FAULT = "3% scale error", "TF32's error"
FAULTS: dict[str, Fault] = {
    "zeros": lambda buffer, value, stale: buffer.copy_(torch.zeros_like(value)),
    "stale values": lambda buffer, value, stale: buffer.copy_(stale),
    SCALE_FAULT: lambda buffer, value, stale: buffer.copy_(value.double() * 1.03),
    TF32_FAULT: lambda buffer, value, stale: buffer.copy_(_as_tf32(value)),
    "unwritten last row": _unwritten_last_row,
}


class Planted(NamedTuple):
    result: str
    fault: Fault
    stale: Tensor


def right_kernel(trial: Trial) -> LoadedProvider:
    """The reference, or where there is none the kernel under test."""
    if trial.stage.reference is None:
        return load_providers(trial.stage)[0]
    return as_kernel(trial, trial.stage.reference)


def as_kernel(trial: Trial, function: Callable[..., Any]) -> LoadedProvider:
    """A function like the reference, run in float64 and rounded once, so that a fault is its only error."""

    def run(**inputs: Any) -> Results:
        exact_inputs = tensors.upcast(calls.without_buffers(trial.stage, inputs), trial.stage.quantised)
        outputs = calls.name_outputs(trial.stage, {}, function(**exact_inputs))
        buffers = calls.buffers_in(trial.stage, inputs)
        return {
            name: buffers[name].copy_(value)
            if name in buffers
            else value.to(trial.answers.yardstick[name].dtype)
            for name, value in outputs.items()
        }

    return LoadedProvider("mutant", Provider(run), "kernel")


def with_fault(trial: Trial, right: LoadedProvider, planted: Planted) -> LoadedProvider:
    def spoil(value: Tensor, buffer: Tensor | None = None) -> Tensor:
        buffer = torch.empty_like(value) if buffer is None else buffer
        planted.fault(buffer, value, planted.stale)
        return buffer

    def run(**inputs: Any) -> Results:
        for name in trial.stage.gradients:
            if calls.gradient_name(name) == planted.result:
                inputs[name] = inputs[name].view_as(inputs[name])
                inputs[name].register_hook(spoil)
        buffer = calls.buffers_in(trial.stage, inputs).get(planted.result)
        if buffer is not None:
            inputs[planted.result] = buffer.clone()
        outputs = calls.name_outputs(trial.stage, inputs, right.bind(inputs)())
        if planted.result in outputs:
            outputs[planted.result] = spoil(outputs[planted.result], buffer)
        return outputs

    return LoadedProvider("mutant", Provider(run, triton=right.spec.triton), "kernel")


def _ignoring_strides(trial: Trial, right: LoadedProvider) -> LoadedProvider:
    def as_if_contiguous(gradient: Tensor) -> Tensor:
        return gradient.as_strided(gradient.shape, torch.empty(gradient.shape, device="meta").stride())

    def run(**inputs: Any) -> Results:
        outputs = calls.name_outputs(trial.stage, inputs, right.bind(inputs)())
        for name in trial.answers.incoming:
            outputs[name].register_hook(as_if_contiguous)
        return outputs

    return LoadedProvider("mutant", Provider(run), "kernel")


def _applies(fault: str, value: Tensor, dtype: str | None) -> bool:
    if fault == TF32_FAULT:
        return (
            dtype == "fp32"
            and value.dtype == torch.float32
            and not tensors.equal_bits(_as_tf32(value), value)
        )
    return value.is_floating_point() or fault != SCALE_FAULT


def generic_mutants(trial: Trial, stale: Results, dtype: str | None) -> dict[str, LoadedProvider]:
    """Each fault in each of the `stale` results' places. `dtype` is the case's."""
    right = right_kernel(trial)
    found = {
        f"{fault_name} in {name}": with_fault(trial, right, Planted(name, fault, value))
        for name, value in stale.items()
        for fault_name, fault in FAULTS.items()
        if _applies(fault_name, value, dtype)
    }
    if any(gradient.numel() > 1 for gradient in trial.answers.incoming.values()):
        found["incoming gradient's strides ignored"] = _ignoring_strides(trial, right)
    return found
