"""Calling one of kcli's functions in a new process."""

import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from kcli.core.entry_points import script_folders
from kcli.core.errors import InputError, one_line

_POLL_SECONDS = 0.2

# prctl(PR_SET_PDEATHSIG): it must not outlive a command that is killed, and keep the GPU.
_PROGRAM = """
import ctypes, pkgutil, signal, sys
ctypes.CDLL(None).prctl(1, signal.SIGKILL)
pkgutil.resolve_name(sys.argv[1])(*sys.argv[2:])
"""


def start(
    function: str, *words: str, under: Sequence[str] = (), compiles: bool = False, **options: Any
) -> "subprocess.Popen[bytes]":
    """`function` is "module:name". With `compiles`, Triton does not interpret there. End it with `stop`."""
    folders = (folder for folder in sys.path if folder not in script_folders)
    variables = {"PYTHONPATH": os.pathsep.join(folders), "PYTHONUNBUFFERED": "1"}
    options = {"stdin": subprocess.DEVNULL, "stdout": 2} | options  # what a plugin prints is not data
    return subprocess.Popen(
        [*under, sys.executable, "-P", "-c", _PROGRAM, function, *words],
        env=os.environ | variables | ({"TRITON_INTERPRET": "0"} if compiles else {}),
        start_new_session=True,  # Ctrl-C is for the command, and a kill for the process's compilers too
        **options,
    )


def stop(process: "subprocess.Popen[bytes]") -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@contextmanager
def calling(function: str, *args: Any, **options: Any) -> Iterator[tuple["subprocess.Popen[bytes]", Path]]:
    """Starts the call, and stops it with the block. Yields its process, and the file for its answer."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call").write_bytes(pickle.dumps((function, args)))
        process = start(f"{__name__}:answer", folder, **options)
        try:
            yield process, Path(folder, "answer")
        finally:
            stop(process)


def call(function: str, *args: Any, **options: Any) -> Any:
    with calling(function, *args, **options) as started:
        result = _result(*started)
    if isinstance(result, Exception):
        raise result
    return result


def call_each(
    function: str,
    calls: Sequence[Sequence[Any]],
    jobs: int,
    on_wait: Callable[[list[int]], None],
    **options: Any,
) -> Generator[tuple[int, Any], None, None]:
    """`jobs` at once. Yields each call's position, with its result or its error, as it ends.

    `on_wait` is told again and again which are running.
    """
    waiting = list(enumerate(calls))
    running: dict[int, tuple[ExitStack, subprocess.Popen[bytes], Path]] = {}
    with ExitStack() as every_call:
        while waiting or running:
            if waiting and len(running) < jobs:
                position, args = waiting.pop(0)
                own = every_call.enter_context(ExitStack())
                running[position] = own, *own.enter_context(calling(function, *args, **options))
                continue
            on_wait(list(running))
            time.sleep(_POLL_SECONDS)
            for position, (own, process, file) in list(running.items()):
                if process.poll() is not None:
                    del running[position]
                    with own:
                        yield position, _result(process, file)


def _result(process: "subprocess.Popen[bytes]", file: Path) -> Any:
    if (code := process.wait()) or not file.exists():
        return ChildProcessError(f"its process exited with code {code}")
    return pickle.loads(file.read_bytes())


def answer(folder: str) -> None:
    function, args = pickle.loads(Path(folder, "call").read_bytes())
    try:
        result = pkgutil.resolve_name(function)(*args)
    except Exception as error:  # which may not survive pickling
        kind = next((kind for kind in (InputError, RuntimeError) if isinstance(error, kind)), None)
        result = kind(str(error)) if kind else RuntimeError(one_line(error))
        result.add_note(traceback.format_exc())  # for --debug
    Path(folder, "answer").write_bytes(pickle.dumps(result))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # at exit, Triton 3.9 prints pages about its own leaks
