"""Compiling for a GPU the launches that the interpreter ran, since it accepts code that the compiler refuses.

Triton chooses between the two at import, so other processes compile, while this one goes on interpreting.
"""

import ast
import functools
import inspect
import io
import pickle
import queue
import subprocess
import textwrap
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import cloudpickle
import torch

from kcli.core import processes
from kcli.core.entry_points import script_folders
from kcli.core.errors import one_line
from kcli.correctness import compile_worker
from kcli.correctness.compile_worker import Refusal

_MOST_WORKERS = 4
_ALIGNMENT = 16


class Compiler:
    def __init__(self, cores: int) -> None:
        self._threads = ThreadPoolExecutor(min(_MOST_WORKERS, cores))
        self._idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()
        self._workers: list[subprocess.Popen[bytes]] = []
        self._known: dict[tuple[bytes, bytes], Future[Refusal | None]] = {}
        self._pickled_kernel = functools.cache(_pickled)
        self._pending: list[Future[Refusal | None]] = []
        self._is_listening = False

    def submit(self, kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if not self._is_listening:
            return
        try:
            launch = self._pickled_kernel(kernel), _pickled((args, kwargs))
        except (TypeError, OSError, pickle.PicklingError) as error:
            self._pending.append(
                self._threads.submit(Refusal, "unsent", f"{kernel.__name__}: {one_line(error)}")
            )
            return
        if launch not in self._known:
            self._known[launch] = self._threads.submit(self._compile, kernel.__name__, launch)
        self._pending.append(self._known[launch])

    def refusals(self) -> list[Refusal]:
        """Of the launches since `listen`."""
        return [refusal for future in self._pending if (refusal := future.result())]

    def listen(self) -> None:
        self._pending, self._is_listening = [], True

    def stop_listening(self) -> None:
        """Reruns launch the same kernels, at most with other strides."""
        self._is_listening = False

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            processes.stop(worker)

    def _compile(self, name: str, launch: tuple[bytes, bytes]) -> Refusal | None:
        try:
            worker = self._idle.get_nowait()
        except queue.Empty:
            worker = self._start_worker()
        assert worker.stdin and worker.stdout
        try:
            pickle.dump((name, *launch), worker.stdin)
            worker.stdin.flush()
            refusal: Refusal | None = pickle.load(worker.stdout)
        except (EOFError, BrokenPipeError):
            return Refusal("refused", f"{name} makes the compiler exit with code {worker.wait()}")
        self._idle.put(worker)
        return refusal

    def _start_worker(self) -> "subprocess.Popen[bytes]":
        pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        worker = processes.start(f"{compile_worker.__name__}:serve", *script_folders, compiles=True, **pipes)
        self._workers.append(worker)
        return worker


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A kernel travels as its Python function, and a tensor as all that the compiler sees of it."""

    def reducer_override(self, value: Any) -> Any:
        from triton.runtime.interpreter import InterpretedFunction
        from triton.runtime.jit import ConstexprFunction

        if isinstance(value, torch.Tensor):
            return compile_worker.pointer, (str(value.dtype), value.data_ptr() % _ALIGNMENT)
        if isinstance(value, InterpretedFunction):
            return compile_worker.decorated, ("jit", value.kwargs, *_with_context(value.fn))
        if isinstance(value, ConstexprFunction):
            return compile_worker.decorated, ("constexpr_function", {}, *_with_context(value.fn))
        return super().reducer_override(value)


def _with_context(function: Any) -> tuple[Any, str, dict[str, Any]]:
    """The function, its file, and the globals that its source names."""
    definition: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    definition.decorator_list = []
    names = {node.id for node in ast.walk(definition) if isinstance(node, ast.Name)}
    names = (names - set(function.__code__.co_varnames)) & set(function.__globals__)
    return function, inspect.getfile(function), {name: function.__globals__[name] for name in names}


def _pickled(value: object) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()
