"""Timing calls as the replay of a CUDA graph, which is how servers make them."""

import gc
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch

from kcli.api import Unsupported, Wrong
from kcli.benchmark.clocks import Call, CudaClock, Reading, issue
from kcli.benchmark.workload import Workload
from kcli.core.errors import one_line
from kcli.core.machine import is_out_of_memory
from kcli.correctness import calls, tensors

_REPLAY_HOST_US = 500
_WAITING_TRIES = 3
_MOST_DIFFERENCE = 0.02  # relative, between two runs that both round: far under what a missed launch leaves


class GraphClock(CudaClock):
    method = "cuda-events/graph/cold-l2"

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.cuda.Stream(device)

    def repeatable(
        self, batch: Callable[[], Sequence[Call]], keep: int, expected_host_us: float
    ) -> Callable[[], Reading]:
        if not any(self.measure(batch()[:1], 1, expected_host_us).gapless for _ in range(_WAITING_TRIES)):
            raise Unsupported("it makes the host wait for the GPU, which a CUDA graph cannot hold")
        before, timed, count = self._capture(batch, lambda made: issue(made, keep))

        def measure() -> Reading:
            before.replay()
            whole = self.measure([timed.replay], 1, _REPLAY_HOST_US)
            return whole._replace(device_us=whole.device_us / count)

        return measure

    def host_time(self, calls: Iterable[Call]) -> float | None:
        return None

    def check(self, workload: Workload) -> None:
        """A launch that a capture misses would cost a replay nothing."""
        returned: list[object] = []
        before, timed, _ = self._capture(lambda: [workload.call(0)], lambda made: returned.append(made[0]()))
        inputs = workload.rotation.sets[0]
        buffers = calls.buffers_in(workload.stage, inputs)
        read = {name: tensor for name, tensor in tensors.tensors_in(inputs).items() if name not in buffers}
        if any(buffer.data_ptr() == t.data_ptr() for buffer in buffers.values() for t in read.values()):
            return  # it works in place, so no two calls give the same
        for tensor in tensors.tensors_in({"returned": returned, **buffers}).values():
            if tensor.is_cuda and not tensors.shares_memory(tensor, read):
                tensors.poison(tensor.detach())
        before.replay()  # only now: a result may lie where a saved tensor did
        timed.replay()
        replayed = {name: t.detach().clone() for name, t in workload.results(0, returned[0]).items()}
        for name, eager in workload.results(0, workload.call(0)()).items():
            if not _is_near(replayed[name], eager.detach()):
                raise Wrong(f"{name} has other values when a CUDA graph replays the call")

    def _capture(
        self, batch: Callable[[], Sequence[Call]], make: Callable[[Sequence[Call]], object]
    ) -> tuple[torch.cuda.CUDAGraph, torch.cuda.CUDAGraph, int]:
        """A graph of what is not timed, such as the forward passes of backward ones, and one of the calls."""
        before, timed = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(self._stream):
                with _capturing(before):
                    made = batch()
                with _capturing(timed, before):
                    make(made)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            with torch.cuda.stream(self._stream), _capturing(torch.cuda.CUDAGraph()):
                pass  # after a broken capture, only a whole one frees torch's random numbers
            raise Unsupported(f"a CUDA graph cannot hold it: {one_line(error)}") from error
        return before, timed, len(made)


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, memory_of: torch.cuda.CUDAGraph | None = None) -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty|Synchronization debug mode")
        gc.disable()  # freeing an older graph would end the capture
        torch.cuda.set_sync_debug_mode("error")  # which refuses a wait before CUDA sees it
        graph.capture_begin(pool=memory_of.pool() if memory_of else None)
        try:
            yield
        except BaseException:
            with suppress(RuntimeError):
                graph.capture_end()
            raise
        else:
            graph.capture_end()
        finally:
            torch.cuda.set_sync_debug_mode("default")
            gc.enable()


def _is_near(a: torch.Tensor, b: torch.Tensor) -> bool:
    if tensors.equal_bits(a, b):
        return True
    a, b = (x.float().nan_to_num(0, 0, 0) for x in (a, b))
    return bool((a - b).norm() <= _MOST_DIFFERENCE * b.norm())
