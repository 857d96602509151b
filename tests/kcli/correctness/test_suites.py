"""`verify` over several kernels at once, and over one dtype."""

import os
import sys

import pytest

from kcli.core import cases, entry_points, registry

PLUGINS = """
import os
from dataclasses import dataclass

import torch

from kcli.api import Plugin


@dataclass(frozen=True)
class Case:
    width: int = 8


def plugin(kernel):
    return Plugin(
        case=Case,
        inputs=lambda case, device: {"x": torch.randn(case.width, 64, device=device)},
        reference=lambda x: x.tanh(),
        providers={"own": kernel},
        verify_cases=[Case(), Case(3)],
    )


dies, right, wrong = plugin(lambda x: os._exit(3)), plugin(lambda x: x.tanh()), plugin(lambda x: x)
"""


def test_kernels_at_once_keep_their_order_and_their_verdicts(kcli, tmp_path, monkeypatch):
    names = "dies", "right", "wrong"
    (metadata := tmp_path / "three-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: three\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        "\n".join(["[kcli.plugins]", *(f"{n} = three:{n}" for n in names)])
    )
    (tmp_path / "three.py").write_text(PLUGINS)
    sys.path.insert(0, os.fspath(tmp_path))
    own = {name: entry for name, entry in entry_points.installed().items() if name in names}
    monkeypatch.setattr(entry_points, "installed", lambda: own)

    result = kcli("verify --jobs 2 --format json")
    assert result.code == 1
    assert [(check["kernel"], check["status"]) for check in result.records] == [
        ("dies", "crashed"),
        *[("right", "ok")] * 2,
        *[("wrong", "wrong")] * 2,
    ]
    assert result.records[0]["reason"] == "its process exited with code 3"
    assert [check["params"]["width"] for check in result.records[1:3]] == [8, 3]


@pytest.mark.parametrize("command", ["verify merge", "sweep merge"])
@pytest.mark.parametrize("jobs", ["0", "-1", "2.5", "many"])
def test_a_bad_number_of_jobs_is_refused(kcli, command, jobs):
    result = kcli(f"{command} --jobs={jobs}")
    assert result.code == 2
    assert f"--jobs is '{jobs}', but must be auto" in result.err


def test_quick_drops_only_what_differs_in_the_dtype_alone():
    listed = registry.load("merge").spec.verify_cases
    assert [case.dtype for case in listed[:18:6]] == ["fp16", "fp32", "bf16"]
    assert cases.in_one_dtype(listed) == [*listed[:6], *listed[18:]]
