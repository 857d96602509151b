"""What is timed: one provider in one mode, rotating over sets of inputs."""

import functools
import itertools
import math
from typing import Any

import torch

from kcli.api import Stage
from kcli.benchmark.clocks import Call
from kcli.core.machine import free_memory
from kcli.core.providers import LoadedProvider
from kcli.correctness import calls
from kcli.correctness.calls import Results
from kcli.correctness.tensors import tensors_in

MAX_SETS = 32
MAX_CALLS = 64
COLD_FACTOR = 4  # data has left the cache once this many times its size has passed through


class Rotation:
    """Sets of inputs that every provider shares, enough that each is out of cache when its turn comes."""

    def __init__(
        self, stage: Stage[Any], case: Any, device: torch.device, seed: int, cache_bytes: int
    ) -> None:
        self.seed = seed
        self.sets = [calls.draw_inputs(stage, case, device, seed)]
        held = sum(len(tensor.untyped_storage()) for tensor in tensors_in(self.sets[0]).values())
        touched = max(1, stage.bytes_moved(case) if stage.bytes_moved else held)
        needed = max(2, math.ceil(COLD_FACTOR * cache_bytes / touched))
        # The factor leaves room for the peers' temporaries.
        affordable = free_memory(device) // (16 * max(held, touched))
        count = min(needed, MAX_SETS, affordable)
        self.sets += [calls.draw_inputs(stage, case, device, seed + offset) for offset in range(1, count)]
        # With too few sets to evict each other, a batch uses each one once, after the clock's flush.
        self.max_calls = MAX_CALLS if count == needed else len(self.sets)
        self.incoming: dict[int, Results] = {}


class Workload:
    def __init__(self, stage: Stage[Any], provider: LoadedProvider, mode: str, rotation: Rotation) -> None:
        self.stage, self.mode, self.rotation = stage, mode, rotation
        self._provider = provider
        # Also for `forward`, which is thus the first half of `full`, and not a different program.
        self._leaves = [calls.make_leaves(stage, inputs) for inputs in rotation.sets]
        self._forward = [
            provider.bind(inputs | leaves) for inputs, leaves in zip(rotation.sets, self._leaves, strict=True)
        ]
        self._turns = itertools.cycle(range(len(rotation.sets)))

    def batch(self, count: int) -> list[Call]:
        """The next calls to time."""
        return list(map(self.call, itertools.islice(self._turns, count)))

    def call(self, turn: int) -> Call:
        """On one set of inputs. For a backward pass, this runs its forward pass."""
        if self.mode == "forward":
            return self._forward[turn]
        if self.mode == "full":
            return functools.partial(self._full, turn)
        return functools.partial(self._backward, turn, self._outputs(turn))

    def results(self, turn: int, returned: Any) -> Results:
        """By their names, from what `call(turn)` returned."""
        if self.mode != "forward":
            return dict(returned)
        inputs = self.rotation.sets[turn]
        return calls.name_outputs(self.stage, inputs, self._provider.finished(returned, inputs))

    def _outputs(self, turn: int) -> Results:
        return calls.name_outputs(self.stage, self.rotation.sets[turn], self._forward[turn]())

    def _backward(self, turn: int, outputs: Results) -> Results:
        incoming = self.rotation.incoming
        if turn not in incoming:  # met during the warm-up
            incoming[turn] = calls.random_incoming(outputs, self.rotation.seed + MAX_SETS + turn)
        return calls.take_gradients(outputs, self._leaves[turn], incoming[turn])

    def _full(self, turn: int) -> Results:
        return self._backward(turn, self._outputs(turn))
