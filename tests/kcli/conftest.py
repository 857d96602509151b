import dataclasses
import faulthandler
import json
import multiprocessing
import os
import pkgutil
import sys
from types import SimpleNamespace

import pytest
import torch

from kcli.benchmark import clocks, sampling
from kcli.benchmark.bench import measure_ceilings
from kcli.cli.app import main
from kcli.core import entry_points, processes
from kcli.core.compat import load_dynamo
from kcli.correctness.compiling import Compiler
from kcli.sweep import supervisor


@pytest.fixture(autouse=True)
def without_leftover_imports(tmp_path, monkeypatch):
    """Loading a plugin from a file adds its folder to the path."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    known = set(sys.modules)
    yield
    for name in set(sys.modules) - known:
        if str(getattr(sys.modules[name], "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def install(monkeypatch):
    """Replaces the installed plugins with the given ones."""

    def install(**plugins):
        entries = {
            name: SimpleNamespace(name=name, value=name, load=lambda plugin=plugin: plugin)
            for name, plugin in plugins.items()
        }
        monkeypatch.setattr(entry_points, "installed", lambda: entries)

    return install


@pytest.fixture
def kcli(capsys, monkeypatch):
    """Runs the command in this process."""
    monkeypatch.setattr(sampling, "SECONDS_PER_PROVIDER", 0.05)
    monkeypatch.setattr(clocks.CpuClock, "cache_bytes", 1 << 20)  # flushing takes longer than most tests

    def run(line, *more):
        code = main([*line.split(), *more])
        out, err = capsys.readouterr()
        return SimpleNamespace(
            code=code, out=out, err=err, records=json.loads(out) if out[:1] == "[" else None
        )

    return run


@pytest.fixture
def bench(install, kcli):
    """Benchmarks a plugin, and returns the exit code and each provider's last row."""

    def run(plugin, options=""):
        install(toy=plugin)
        result = kcli(f"bench toy --format json {options}")
        assert result.records, result.err
        return result.code, {row["provider"]: row for row in result.records}

    return run


@pytest.fixture
def verify(install, kcli):
    """The outcome of the first case, which is the only one that is run."""

    def run(plugin, options=""):
        install(toy=dataclasses.replace(plugin, verify_cases=plugin.verify_cases[:1]))
        result = kcli(f"verify toy --format json {options}")
        return result.records[0] if result.records else {"status": result.code, "reason": result.err}

    return run


@pytest.fixture
def without_compiling(monkeypatch):
    """For kernels that test_compile.py compiles."""
    monkeypatch.setattr(Compiler, "submit", lambda *launch: None)


@pytest.fixture
def forked_workers(monkeypatch):
    """A worker is a fork of this process, which saves seconds. CUDA and OpenMP do not survive one."""

    def start(function, *words, pass_fds):
        def serve():
            os.setsid()
            faulthandler.disable()
            sys.stdout = sys.stderr
            pkgutil.resolve_name(function)(*words)

        (fork := multiprocessing.get_context("fork").Process(target=serve)).start()
        return ForkedProcess(fork)

    if not torch.cuda.is_available() and torch.get_num_threads() == 1:
        load_dynamo()
        measure_ceilings(torch.device("cpu"))  # which are cached
        monkeypatch.setattr(supervisor, "processes", SimpleNamespace(start=start, stop=processes.stop))


class ForkedProcess:
    """What the supervisor uses of a `Popen`."""

    def __init__(self, fork):
        self.pid, self.wait, self._fork = fork.pid, fork.join, fork

    def poll(self):
        return self._fork.exitcode

    returncode = property(poll)
