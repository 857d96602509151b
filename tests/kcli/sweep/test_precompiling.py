"""Compiling for a sweep before it is timed."""

import pytest

from kcli.results import read_results
from kcli.sweep.run import Sweep

PLUGIN = """
import os
from dataclasses import dataclass
from pathlib import Path

import torch

from kcli.api import Plugin, Provider


@dataclass(frozen=True)
class Case:
    width: int = 8


def kernel(x):
    first = Path(__file__).with_name(f"{len(x)}.first")
    if not first.exists():
        first.write_text(str(os.getpid()))
        x.new_empty(1 << 42)  # which only a helper meets
    Path(__file__).with_name("last").write_text(str(os.getpid()))
    return x.tanh()


plugin = Plugin(
    case=Case,
    inputs=lambda case, device: {"x": torch.randn(case.width, 64, device=device)},
    reference=lambda x: x.tanh(),
    providers={"own": Provider(kernel, triton=True)},
    verify_cases=[Case()],
)
"""


@pytest.mark.gpu
def test_helpers_make_each_first_call_and_leave_no_verdict(kcli, tmp_path):
    (tmp_path / "marked.py").write_text(PLUGIN)
    result = kcli(f"sweep {tmp_path}/marked.py --width 8,4096 --jobs 2 --sample-time 0.01")
    assert result.code == 0, result.err
    assert read_results(tmp_path / "results")["status"].to_list() == ["ok", "ok"]
    helpers = [path.read_text() for path in tmp_path.glob("*.first")]
    assert len(helpers) == 2
    assert (tmp_path / "last").read_text() not in helpers


@pytest.mark.gpu
def test_the_worker_compiles_nothing_and_autotunes_for_itself(kcli, tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    monkeypatch.setenv("TRITON_HOME", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    run, ahead = Sweep.run, {}

    def compiled():
        own = [*tmp_path.rglob("merge_states_kernel.cubin")]
        return {path: path.stat().st_mtime_ns for path in (*own, *tmp_path.glob("inductor/fxgraph/*/*/*"))}

    def noting_the_caches(*arguments):
        assert not list(tmp_path.rglob("*.best_config"))
        ahead.update(compiled())
        run(*arguments)

    monkeypatch.setattr(Sweep, "run", noting_the_caches)
    options = "--tokens 64 --heads 2,3,4 --provider kcli,torch.compile --sample-time 0.01"
    assert kcli(f"sweep merge-states {options} --jobs 2").code == 0
    assert len(ahead) == 6
    assert compiled() == ahead
    assert list(tmp_path.rglob("*.best_config"))
