"""Ordering all of a GPU's streams against the current one, which PyTorch has no call for."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from kcli.core.compat import spin_gpu

_SPIN_CYCLES_PER_US = 2500  # at or above any GPU's clock, so that a hold is never too short
_LONGEST_HOLD_US = 100_000
_LEAST_STRAY_US = 2  # the shortest kernel takes longer


def hold_stream(microseconds: float) -> None:
    """Keep the current stream busy for at least so long, while the host queues work behind it."""
    spin_gpu(int(microseconds * _SPIN_CYCLES_PER_US))


def hold_other_streams() -> None:
    """Make whatever is queued next, on any stream, wait for what the current one holds now."""
    _in_context("cuCtxWaitEvent", _recorded())


@contextmanager
def stray_work(host_us: float, strays: list[float]) -> Iterator[None]:
    """Appends the microseconds by which the block's work on other streams outlasts the current stream's."""
    hold_stream(min(2 * host_us, _LONGEST_HOLD_US))
    hold_other_streams()
    start = _recorded()
    yield
    # The second wait finds nothing left, and so shows what waiting itself takes.
    end, joined, idle = _recorded(), _join_other_streams(), _join_other_streams()
    was_held = not start.query()  # or else the gaps between these events are the host's
    idle.synchronize()
    stray_us = 1e3 * (end.elapsed_time(joined) - joined.elapsed_time(idle))
    if was_held and stray_us > _LEAST_STRAY_US:
        strays.append(stray_us)


def _recorded() -> Any:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _join_other_streams() -> Any:
    everything = _recorded()  # PyTorch makes an event's handle when it is first recorded
    _in_context("cuCtxRecordEvent", everything)
    everything.wait()
    return _recorded()


def _in_context(function: str, event: Any) -> None:
    """Drivers before CUDA 12.5 lack these functions."""
    if call := getattr(_driver(), function, None):
        context = ctypes.c_void_p()
        if code := _driver().cuCtxGetCurrent(ctypes.byref(context)) or call(
            context, ctypes.c_void_p(event.cuda_event)
        ):
            raise RuntimeError(f"{function} failed with CUDA error {code}")


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
