"""A call's launches from torch.profiler, under the conditions in which `bench` times it."""

import collections
import functools
import json
import statistics
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.profiler import ProfilerActivity, profile, record_function

from kcli.benchmark.clocks import Call, Clock
from kcli.benchmark.sampling import Sampler
from kcli.core.errors import InputError
from kcli.profile.launches import Launch, resources
from kcli.profile.resources import WARP, Arch

_CALL = "kcli call"
_BATCHES, _MOST_CALLS = 5, 16
_ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")

Event = Mapping[str, Any]


def record_trace(sampler: Sampler, clock: Clock) -> tuple[bytes, int]:
    """In Chrome's format, and the number of calls in each of its batches."""
    workload, host_us = sampler.workload, 4 * (sampler.host_us or 0)
    count = min(max(sampler.calls_per_sample, 2), workload.rotation.max_calls, _MOST_CALLS)
    with warnings.catch_warnings(action="ignore"), tempfile.TemporaryDirectory() as folder:
        with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
            # The profiler slows the host, so each batch sizes the next one's blocker.
            for _ in range(_BATCHES):
                batch = [functools.partial(_marked, call) for call in workload.batch(count)]
                host_us = clock.measure(batch, len(workload.rotation.sets), host_us).host_us
        profiler.export_chrome_trace(str(file := Path(folder, "trace.json")))
        return file.read_bytes(), count


def _marked(call: Call) -> object:
    with record_function(_CALL):
        return call()


def launches_in(trace: bytes, calls_in_a_batch: int, arch: Arch) -> list[Launch]:
    """Medians over the calls that launch the commonest sequence."""
    calls: dict[tuple[str, ...], list[list[Any]]] = collections.defaultdict(list)
    end: float | None = None
    for number, events in enumerate(_by_call(json.loads(trace)["traceEvents"])):
        end = end if number % calls_in_a_batch else None  # before a batch, the clock's own work runs
        timed = []
        for event in events:
            start, stop = event["ts"], event["ts"] + event["dur"]
            since = start if end is None else end
            timed.append(
                (event, max(stop - max(start, since), 0), None if end is None else max(start - end, 0))
            )
            end = max(stop, since)
        calls[tuple(event["name"] for event in events)].append(timed)
    usual: list[list[Any]] = max(calls.values(), key=len, default=[[]])
    if not usual[0]:
        raise InputError(
            "torch.profiler saw no work on the GPU: the call has none, or CUPTI is not available"
        )
    launches = []
    for same in zip(*usual, strict=True):
        repeats, times, gaps = zip(*same, strict=True)
        gap = statistics.median([gap for gap in gaps if gap is not None] or [0])
        launches.append(replace(_described(repeats[0], arch), time_us=statistics.median(times), gap_us=gap))
    return launches


def _by_call(events: Sequence[Event]) -> list[list[Event]]:
    """The GPU's events, by the call during which the host asked for them. Autograd asks in another thread."""
    events = sorted((event for event in events if "dur" in event), key=lambda event: event["ts"])
    asked = {
        e["args"].get("correlation"): e["ts"]
        for e in events
        if e.get("cat") in ("cuda_runtime", "cuda_driver")
    }
    on_gpu = [(asked.get(e["args"].get("correlation"), -1), e) for e in events if e.get("cat") in _ON_GPU]
    marks = (event for event in events if (event.get("cat"), event["name"]) == ("user_annotation", _CALL))
    return [
        [event for when, event in on_gpu if mark["ts"] <= when <= mark["ts"] + mark["dur"]] for mark in marks
    ]


def _described(event: Event, arch: Arch) -> Launch:
    if event["cat"] != "kernel":
        return Launch(event["name"])
    facts = event["args"]
    x, y, z = facts["block"]
    used: Any = resources(arch, -(-x * y * z // WARP), facts["registers per thread"], facts["shared memory"])
    return Launch(event["name"], grid=tuple(facts["grid"]), **used)
