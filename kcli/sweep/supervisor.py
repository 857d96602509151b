"""Starting a worker, watching it, and replacing it when it hangs or dies."""

import contextlib
import functools
import logging
import multiprocessing
import signal
import subprocess
from collections.abc import Callable
from typing import Any

from kcli.benchmark.bench import Settings
from kcli.core import processes
from kcli.core.errors import InputError
from kcli.core.registry import Source
from kcli.sweep.messages import Activity, Fault, GivingUp, ProviderKey, Ready, Start, Turn

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_START_SECONDS = 300


class WorkerLost(Exception):
    def __init__(self, fault: Fault, culprit: ProviderKey | None) -> None:
        super().__init__(fault.reason)
        self.fault, self.culprit = fault, culprit


class Worker:
    """For one kernel only, since importing a peer may change PyTorch's settings for the whole process."""

    def __init__(self, server: str, source: Source, settings: Settings, timeout: float) -> None:
        self._start = Start(server, source, settings, logging.getLogger("kcli").level)
        self._timeout = timeout
        self._process: subprocess.Popen[bytes] | None = None

    def launch(self, *modules: str) -> None:
        """Before `start`, so that it imports these meanwhile. It leaves the device alone until then."""
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            descriptor = theirs.fileno()
            words = "kcli.sweep.worker:serve", str(descriptor), *modules
            self._process = processes.start(*words, pass_fds=[descriptor])

    def start(self) -> Ready:
        if not self._is_alive():
            self.close()
            self.launch()
        ready: Ready = self._exchange(
            self._start, max(self._timeout, _START_SECONDS), functools.cache(log.warning)
        )
        return ready

    def ask(self, request: object, report: Callable[[str], None]) -> Any:
        """Raises `WorkerLost`, after which the next request starts another."""
        if not self._is_alive():  # a death while idle is nobody's fault
            self.start()
        return self._exchange(request, self._timeout, report)

    def close(self) -> None:
        if process := self._process:
            self._process = None
            processes.stop(process)
            self._connection.close()

    def _is_alive(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def _exchange(self, request: object, limit: float, report: Callable[[str], None]) -> Any:
        culprit = None
        with contextlib.suppress(ConnectionError):  # its death shows below
            self._connection.send(request)
        while isinstance(message := self._receive(limit), Turn | Activity):
            if isinstance(message, Turn):
                culprit = message.key
            else:
                report(message.text)
        if isinstance(message, InputError):
            raise message
        if isinstance(message, GivingUp):
            message = Fault("crashed", message.reason)
        if isinstance(message, Fault):
            self.close()
            raise WorkerLost(message, culprit)
        return message

    def _receive(self, limit: float) -> Any:
        assert self._process
        waited = 0.0  # counted in polls, so that time spent suspended is not held against the worker
        with contextlib.suppress(EOFError, ConnectionError):
            while self._process.poll() is None or self._connection.poll():
                if self._connection.poll(_POLL_SECONDS):
                    return self._connection.recv()
                if (waited := waited + _POLL_SECONDS) >= limit:
                    return Fault("timeout", f"it made no progress in {limit:g} s, and was stopped")
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        code = self._process.returncode
        if code is not None and code < 0:
            return Fault("crashed", f"its process was killed by signal {-code} ({signal.strsignal(-code)})")
        return Fault("crashed", f"its process exited with code {code}")
