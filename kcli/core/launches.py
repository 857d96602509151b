"""Recording a call's Triton launches, and compiling them in parallel, through Triton's private parts."""

import functools
import gc
import multiprocessing
import multiprocessing.connection
import os
import statistics
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from unittest import mock

import psutil
from torch import Tensor

from kcli.core.compat import UNINITIALISED, AfterEachOperation, tree_leaves

_PROCESS_BYTES = 1 << 30  # that a compiler may need
_PATIENCE_SECONDS, _PATIENCE_FACTOR = 10, 4


@dataclass
class TritonLaunch:
    name: str
    grid: tuple[int, ...]
    scalars: str
    """Its arguments but the tensors."""
    compiled: Callable[[], Any]
    """Returns Triton's compiled kernel."""
    uncompiled: Hashable | None
    """Identifies the variant, if this process has not met it before."""


@contextmanager
def recorded(skip: bool = False) -> Iterator[list[TritonLaunch]]:
    """With `skip`, no launch is compiled or run, so their outputs hold garbage."""
    import triton

    run, compile_variant = triton.JITFunction.run, triton.JITFunction._do_compile
    launches: list[TritonLaunch] = []

    def record(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        put_off: list[tuple[Any, ...]] = []
        stand_in = (lambda *request: put_off.append(request)) if skip else compile_variant
        with mock.patch.object(triton.JITFunction, "_do_compile", stand_in):
            found = run(kernel, *args, grid=grid, warmup=warmup or skip, **kwargs)
        _ = kernel.cache_key  # it depends on the order in which kernels are first hashed
        if not warmup:
            named = {p.name: p.default for p in kernel.params} | dict(
                zip(kernel.arg_names, args, strict=False)
            )
            launch = TritonLaunch(
                kernel.__name__,
                (*(grid(named | kwargs) if callable(grid) else grid), 1, 1)[:3],
                _scalars((args, kwargs)),
                functools.partial(compile_variant, *put_off[0]) if put_off else lambda: found,
                (id(kernel), put_off[0][1]) if put_off else None,
            )
            launches.append(launch)
        return None if skip else found

    def hook(metadata: object) -> None:
        """While one is set, code that caches its launches goes through Triton."""

    triton.knobs.runtime.launch_enter_hook.add(hook)
    try:
        with mock.patch.object(triton.JITFunction, "run", record):
            yield launches
    finally:
        triton.knobs.runtime.launch_enter_hook.remove(hook)


def settle_cache() -> None:
    """Makes this process find what others that call this compiled, whatever each ran before."""
    import triton
    from triton.runtime.jit import DependenciesFinder

    os.environ["TRITON_CACHE_DIR"] = triton.knobs.cache.dir  # or Inductor's first kernel moves it
    include = DependenciesFinder._update_hash

    def hash_first(finder: Any, callee: Any) -> None:
        _ = callee.cache_key  # or under Triton 3.6, a key depends on which kernels were hashed before
        include(finder, callee)

    DependenciesFinder._update_hash = hash_first


def _scalars(arguments: object) -> str:
    values = (getattr(leaf, "value", leaf) for leaf in tree_leaves(arguments))  # out of a `tl.constexpr`
    return repr([value for value in values if isinstance(value, int | float | str | tuple | None)])


class ZeroedAllocations(AfterEachOperation):
    """Beside skipped launches, whose outputs may serve as indices. It also lists PyTorch's operations."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[Hashable] = []

    def after(self, operation: Any, result: Any) -> None:
        if operation.overloadpacket in UNINITIALISED:
            result.zero_()
        else:
            self.operations.append(
                (operation, *(t.shape for t in tree_leaves(result) if isinstance(t, Tensor)))
            )


def compile_in_parallel(
    launches: Iterable[TritonLaunch], report: Callable[[str], None] = lambda _: None, patient: bool = True
) -> set[Hashable]:
    """Into Triton's cache on disk, each in a fork. Returns the variants that took their process down.

    Unless `patient`, those also include any that take several times as long as the others.
    An error is left for the real launch to raise.
    """
    waiting = list({launch.uncompiled: launch for launch in launches if launch.uncompiled}.values())
    if not waiting:
        return set()
    import triton
    from triton.runtime.cache import triton_key

    triton_key()  # which hashes the whole compiler, so once for all
    target = triton.runtime.driver.active.get_current_target()
    most = max(1, min(len(os.sched_getaffinity(0)), psutil.virtual_memory().available // _PROCESS_BYTES))
    running: dict[Any, tuple[Hashable, float]] = {}
    lost, seconds = set(), []
    try:
        while waiting or running:
            while waiting and len(running) < most:
                launch = waiting.pop(0)
                process = multiprocessing.get_context("fork").Process(target=_compile, args=(launch, target))
                process.start()
                running[process] = launch.uncompiled, time.monotonic()
            multiprocessing.connection.wait([process.sentinel for process in running], timeout=1)
            report(f"compiling, {len(waiting) + len(running)} to go")
            for process, (variant, start) in list(running.items()):
                taken = time.monotonic() - start
                if process.exitcode is not None:
                    del running[process]
                    seconds.append(taken)
                    if process.exitcode:
                        lost.add(variant)
                elif not patient and _is_straggling(taken, seconds):
                    _kill(process.pid)
    finally:
        for process in running:
            _kill(process.pid)
    return lost


def _is_straggling(taken: float, finished: Sequence[float]) -> bool:
    compiled = [seconds for seconds in finished if seconds > 1]  # the others came from the cache
    usual = statistics.median(compiled) if compiled else _PATIENCE_SECONDS
    return taken > max(_PATIENCE_SECONDS, _PATIENCE_FACTOR * usual)


def _kill(pid: int) -> None:
    with suppress(psutil.Error):
        for process in (*psutil.Process(pid).children(recursive=True), psutil.Process(pid)):
            process.kill()


def _compile(launch: TritonLaunch, target: Any) -> None:
    import triton

    gc.disable()  # a fork must not touch CUDA, not even to free something
    driver = triton.runtime.driver.active
    driver.get_current_target = lambda: target
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    with suppress(Exception):
        compiled = launch.compiled()
        driver.launcher_cls(compiled.src, compiled.metadata)  # which Triton 3.6 builds with a C compiler
