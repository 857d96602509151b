"""One draw of a case's inputs with its truth, against which any provider can be checked."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kcli.api import Inputs, Stage, Wrong
from kcli.core.providers import LoadedProvider
from kcli.correctness import calls, tensors
from kcli.correctness.calls import Results
from kcli.correctness.closeness import PEER, STRICT, compare

# Far from the seeds of any inputs, so that a gradient is not a copy of an input.
_INCOMING_SEED_OFFSET = 1 << 20


@dataclass(frozen=True)
class Verdict:
    """What a passed check found. The first two are None where only invariants were checked."""

    max_error: float | None
    margin: float | None
    part: str | None
    figures: dict[str, float] = field(default_factory=dict)


class Trial:
    def __init__(self, stage: Stage[Any], case: Any, device: torch.device, seed: int, backward: bool) -> None:
        self.stage, self.backward = stage, backward
        self.inputs = calls.draw_inputs(stage, case, device, seed)
        self.part = stage.part(case, self.inputs) if stage.part else None
        self.index = dict(self.part.index) if self.part else {}
        self.index |= {
            calls.gradient_name(name): self.index[name] for name in stage.gradients if name in self.index
        }
        self.incoming: Results = {}
        self._case, self._seed = case, seed
        self.yardstick, self.truth = self._answers({})

    def _answers(self, chosen: Results) -> tuple[Results, Results]:
        """The yardstick and the truth, given a provider's choices."""
        reference = (self.part and self.part.reference) or self.stage.reference
        if not reference:
            return {}, {}
        inputs = calls.without_buffers(self.stage, self.part.inputs if self.part else self.inputs) | chosen
        # TF32 convolutions, PyTorch's default, would make an fp32 yardstick a thousand times too lax.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            yardstick = self._solve(reference, inputs)
        if not (truth := self._solve(reference, tensors.map_floats(inputs, Tensor.double))):
            raise TypeError(f"the reference returned none of the outputs {list(self.stage.outputs)}")
        return yardstick, truth

    def _solve(self, reference: Callable[..., Any], inputs: Inputs) -> Results:
        leaves = calls.make_leaves(self.stage, inputs) if self.backward else {}
        outputs = calls.name_outputs(self.stage, {}, reference(**inputs | leaves))
        if leaves:
            # The yardstick comes first, so these are drawn in the case's dtype and upcast for the truth.
            self.incoming = self.incoming or {
                name: self.stage.incoming(self._case, gradient) if self.stage.incoming else gradient
                for name, gradient in calls.random_incoming(
                    outputs, self._seed + _INCOMING_SEED_OFFSET
                ).items()
            }
            incoming = {name: gradient.to(outputs[name].dtype) for name, gradient in self.incoming.items()}
            outputs |= calls.take_gradients(outputs, leaves, incoming)
        return {name: result.detach() for name, result in outputs.items()}

    def check(self, provider: LoadedProvider, reuse: Inputs | None = None) -> Verdict:
        """Run the provider twice, in the tensors of `reuse` if given, and raise `Wrong` at any fault."""
        inputs = tensors.overwrite(reuse, self.inputs) if reuse else tensors.duplicate(self.inputs)
        first = self.run(provider, inputs)
        verdict = self._judge(first, provider)
        second = self.run(provider, inputs)
        for name, result in first.items():
            if name in second and tensors.equal_bits(result, second[name]):
                continue
            if provider.role == "kernel":
                raise Wrong(f"{name} has other bits on a rerun")
            try:
                return self._judge(second, provider)
            except Wrong as error:
                raise Wrong(f"on a rerun, {error}") from None
        return verdict

    def run(self, provider: LoadedProvider, inputs: Inputs) -> Results:
        """Copies of the provider's results. `inputs` must equal the trial's, and are left so."""
        given = tensors.tensors_in(inputs)
        buffers = calls.buffers_in(self.stage, inputs)
        read_addresses = {t.data_ptr() for name, t in given.items() if name not in buffers}
        for buffer in buffers.values():
            if buffer.data_ptr() not in read_addresses:
                tensors.poison(buffer)

        leaves = calls.make_leaves(self.stage, inputs)
        call = provider.bind(inputs | leaves)
        # Peers are left as they are: under a dispatch mode, torch.compile would run eagerly.
        poisoning = provider.role == "kernel" and not provider.spec.compile
        with tensors.PoisonedAllocations() if poisoning else nullcontext():
            finish = provider.spec.finish
            results = calls.name_outputs(self.stage, inputs, finish(call(), inputs) if finish else call())
            if self.backward:
                results |= self._run_backward(results, leaves)

        copies = {name: result.detach().clone() for name, result in results.items()}
        for result in results.values():
            if not tensors.shares_memory(result, given):
                tensors.poison(result.detach())  # so that a result kept and returned again shows
        for name, buffer in buffers.items():
            buffer.copy_(self.inputs[name])
        for name, tensor in given.items():
            if not tensors.is_unchanged(tensor, self.inputs[name]):
                raise Wrong(f"wrote around {name}" if name in buffers else f"changed its input {name}")
        return copies

    def _run_backward(self, outputs: Results, leaves: dict[str, Tensor]) -> Results:
        incoming = {}
        for name, gradient in self.incoming.items():
            self._checked_piece(name, outputs)
            incoming[name] = torch.zeros_like(outputs[name])
            incoming[name][self.index.get(name, ...)] = gradient
        gradients = calls.take_gradients(outputs, leaves, incoming)
        for name, gradient in self.incoming.items():
            if not tensors.equal_bits(self._checked_piece(name, incoming), gradient):
                raise Wrong(f"changed the incoming gradient of {name}")
        return gradients

    def _checked_piece(self, name: str, results: Results) -> Tensor:
        """The part of a result that the truth covers, once its shape and dtype are known to be right."""
        if name not in results:
            raise Wrong(f"{name} is missing")
        piece = results[name][self.index.get(name, ...)]
        like = calls.buffers_in(self.stage, self.inputs).get(name, self.yardstick[name])
        found = f"{piece.dtype} {list(piece.shape)} on {piece.device}"
        needed = f"{like.dtype} {list(self.truth[name].shape)} on {like.device}"
        if found != needed:
            raise Wrong(f"{name} is {found}, but must be {needed}")
        return piece

    def _judge(self, results: Results, provider: LoadedProvider) -> Verdict:
        bound = STRICT if provider.role == "kernel" else PEER
        if missing := [name for name in self.stage.choices if name not in results]:
            raise Wrong(f"{missing[0]} is missing")
        pieces = {
            name: self._checked_piece(name, results) for name in self.truth if name not in self.stage.choices
        }
        yardstick, truths, figures = self.yardstick, self.truth, None
        if self.stage.choices:  # they are judged first, since the reference trusts them
            figures = self._figures(results)
            yardstick, truths = self._answers({name: results[name] for name in self.stage.choices})
        found = []
        for name, piece in pieces.items():
            if truths[name].is_floating_point() or not self.stage.invariants:
                found.append(compare(name, piece, truths[name], yardstick[name], bound))
            if name in self.index and name not in self.stage.outputs:
                outside = results[name].bool()
                outside[self.index[name]] = False
                if outside.any():
                    raise Wrong(f"{name} is not zero where no gradient came in")
        return Verdict(
            max((closeness.max_error for closeness in found), default=None),
            min((closeness.margin for closeness in found), default=None),
            self.part.label if self.part else None,
            self._figures(results) if figures is None else figures,
        )

    def _figures(self, results: Results) -> dict[str, float]:
        figures = self.stage.invariants(self.inputs, results) if self.stage.invariants else None
        return {name: float(value) for name, value in (figures or {}).items()}
