"""Compiling for a sweep before it is timed."""

import pytest

from kcli.results import read_results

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
    providers={"own": Provider(kernel, triton=True), "compiled": Provider(lambda x: x.tanh(), compile=True)},
    verify_cases=[Case()],
)
"""


@pytest.mark.gpu
def test_helpers_make_each_first_call_and_leave_no_verdict_or_autotuning(kcli, tmp_path, monkeypatch):
    (tmp_path / "marked.py").write_text(PLUGIN)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    result = kcli(f"sweep {tmp_path}/marked.py --width 8,4096 --jobs 2 --sample-time 0.01 --provider own")
    assert result.code == 0, result.err
    assert read_results(tmp_path / "results")["status"].to_list() == ["ok", "ok"]
    helpers = [path.read_text() for path in tmp_path.glob("*.first")]
    assert len(helpers) == 2
    assert (tmp_path / "last").read_text() not in helpers

    monkeypatch.setattr("kcli.sweep.run.Sweep.run", lambda *_: None)
    assert kcli(f"sweep {tmp_path}/marked.py --width 8,4096 --jobs 2 --provider compiled").code == 0
    assert list((tmp_path / "inductor/fxgraph").iterdir())
    assert not list((tmp_path / "inductor").rglob("*.best_config"))
