"""What the reference gives for one draw of a case's inputs."""

import collections
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kcli.api import Part, Stage
from kcli.core.compat import full_precision
from kcli.core.errors import InputError
from kcli.core.machine import is_out_of_memory
from kcli.correctness import calls, tensors
from kcli.correctness.calls import Results

# Far from the seeds of any inputs, so that a gradient is not a copy of an input.
_INCOMING_SEED_OFFSET = 1 << 20


class Piece(NamedTuple):
    """The yardstick's value for `index` of a result."""

    name: str
    label: str
    index: Any
    value: Tensor


class Answers:
    def __init__(self, stage: Stage[Any], case: Any, device: torch.device, seed: int, backward: bool) -> None:
        self.stage, self.backward = stage, backward
        self._case, self._seed = case, seed
        self.inputs = calls.draw_inputs(stage, case, device, seed)
        self.part = stage.part(case, self.inputs) if stage.part else None
        self.index = dict(self.part.index) if self.part else {}
        self.index |= {
            calls.gradient_name(name): self.index[name] for name in stage.gradients if name in self.index
        }
        self.incoming: Results = {}
        """For the part, if there is one."""
        self._kept_pieces: list[Piece] | None = None
        self.yardstick, self.truth = self.given({})

    def given(self, chosen: Results) -> tuple[Results, Results]:
        """The yardstick and the truth, given a provider's choices."""
        if not self.stage.reference:
            return {}, {}
        part = self.part or Part("", self.inputs, {})
        yardstick = self._solve(part, chosen)
        truth = self._solve(replace(part, inputs=tensors.upcast(part.inputs, self.stage.quantised)), chosen)
        if blank := [name for name, value in truth.items() if value.numel() and value.isnan().all()]:
            raise InputError(f"the reference's {blank[0]} is all NaN, so it would check nothing")
        return yardstick, truth

    def whole_incoming(self, outputs: Results) -> Results:
        """For a case with a part. `outputs` lend their shapes. Every call draws the same values."""
        return self._draw_incoming({name: outputs[name].detach().requires_grad_() for name in self.incoming})

    def whole_yardstick(self, outputs: Results, chosen: Results) -> list[Piece]:
        """For a case with a part. It is empty if it does not fit in memory."""
        if self._kept_pieces is not None:
            return self._kept_pieces
        try:
            pieces = self._solve_whole(chosen, self.whole_incoming(outputs))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            pieces = []
        if not chosen and not self.backward:  # gradients in fp32 would crowd the next provider out
            self._kept_pieces = pieces
        return pieces

    def _solve_whole(self, chosen: Results, whole_incoming: Results) -> list[Piece]:
        assert self.part
        pieces: list[Piece] = []
        leaves = calls.make_leaves(self.stage, self.inputs) if self.backward else {}
        sums = {
            name: torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
            for name, x in leaves.items()
        }
        for part in self.part.cover() if self.part.cover else [Part("all of it", self.inputs, {})]:
            index = collections.defaultdict(lambda: ..., part.index)
            incoming = {name: gradient[index[name]] for name, gradient in whole_incoming.items()}
            results = self._solve(part, chosen, incoming)
            for name, total in sums.items():
                total[index[name]] += results.pop(calls.gradient_name(name))
            pieces += [Piece(name, part.label, index[name], value) for name, value in results.items()]
        return pieces + [
            Piece(calls.gradient_name(name), "all of it", ..., total) for name, total in sums.items()
        ]

    def _draw_incoming(self, outputs: Results) -> Results:
        drawn = calls.random_incoming(outputs, self._seed + _INCOMING_SEED_OFFSET)
        alter = self.stage.incoming
        return {name: alter(self._case, gradient) if alter else gradient for name, gradient in drawn.items()}

    def _solve(self, part: Part, chosen: Results, incoming: Results | None = None) -> Results:
        reference = part.reference or self.stage.reference
        assert reference
        inputs = calls.without_buffers(self.stage, part.inputs) | chosen
        leaves = calls.make_leaves(self.stage, inputs) if self.backward else {}
        with full_precision():
            outputs = calls.name_answers(self.stage, reference(**inputs | leaves))
            if leaves:
                # The yardstick comes first, so these are drawn in the case's dtype and upcast for the truth.
                self.incoming = self.incoming or self._draw_incoming(outputs)
                cast = {name: g.to(outputs[name].dtype) for name, g in (incoming or self.incoming).items()}
                outputs |= calls.take_gradients(outputs, leaves, cast)
        return {name: result.detach() for name, result in outputs.items()}
