"""`verify` over several kernels at once, and over one dtype."""

import os
import sys

import pytest

from kcli.core import cases, entry_points, machine, registry

PLUGINS = """
import os
from dataclasses import dataclass
from pathlib import Path

import torch

from kcli.api import Plugin


@dataclass(frozen=True)
class Case:
    width: int = 8


def plugin(kernel, reference=lambda x: x.tanh(), widths=(8, 3), **more):
    return Plugin(
        case=Case,
        inputs=lambda case, device: {"x": torch.randn(case.width, 64, device=device)},
        reference=reference,
        providers={"own": kernel},
        verify_cases=[Case(width) for width in widths],
        **more,
    )


def short_of_memory(once, always=None):
    def tanh(x):
        mark = Path(__file__).with_name(str(once))
        if len(x) == always or (len(x) == once and not mark.exists()):
            mark.touch()
            raise MemoryError
        return x.tanh()

    return tanh


large = plugin(torch.tanh, bytes_moved=lambda case: 5 << 30 if case.width == 3 else 1)
dies, right, wrong = plugin(lambda x: os._exit(3)), plugin(lambda x: x.tanh()), plugin(lambda x: x)
crowded = plugin(short_of_memory(1, always=3), short_of_memory(2), widths=(8, 1, 2, 3))
"""


@pytest.fixture
def only_kernels(tmp_path, monkeypatch):
    def install(*names):
        (metadata := tmp_path / "toys-1.0.dist-info").mkdir()
        (metadata / "METADATA").write_text("Name: toys\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(
            "\n".join(["[kcli.plugins]", *(f"{n} = toys:{n}" for n in names)])
        )
        (tmp_path / "toys.py").write_text(PLUGINS)
        sys.path.insert(0, os.fspath(tmp_path))
        own = {name: entry for name, entry in entry_points.installed().items() if name in names}
        monkeypatch.setattr(entry_points, "installed", lambda: own)

    return install


def test_kernels_at_once_keep_their_order_and_their_verdicts(kcli, only_kernels):
    only_kernels("dies", "right", "wrong")
    result = kcli("verify --jobs 2 --format json")
    assert result.code == 1
    assert [(check["kernel"], check["status"]) for check in result.records] == [
        ("dies", "crashed"),
        *[("right", "ok")] * 2,
        *[("wrong", "wrong")] * 2,
    ]
    assert result.records[0]["reason"] == "its process exited with code 3"
    assert [check["params"]["width"] for check in result.records[1:3]] == [8, 3]


def test_a_case_that_lacks_memory_beside_other_kernels_is_checked_again_alone(kcli, only_kernels):
    only_kernels("crowded", "right")
    checks = kcli("verify --jobs 2 --format json").records
    statuses = [(check["params"]["width"], check["status"]) for check in checks]
    assert statuses == [(8, "ok"), (1, "ok"), (2, "ok"), (3, "skipped"), (8, "ok"), (3, "ok")]


@pytest.mark.parametrize(
    ("held_gib", "capacity_gib", "code"), [(70, 80, 2), (0, 80, 0), (4, 8, 0)], ids=["full", "idle", "small"]
)
def test_a_case_that_other_programs_leave_no_memory_for_is_no_pass(
    kcli, only_kernels, monkeypatch, held_gib, capacity_gib, code
):
    only_kernels("large")
    monkeypatch.setattr(machine, "free_memory", lambda device: 4 << 30)
    monkeypatch.setattr(machine, "held_by_others", lambda device: (held_gib << 30, capacity_gib << 30))
    monkeypatch.setattr("kcli.correctness.verify.is_small", lambda stage, case: True)
    result = kcli("verify --format json")
    assert result.code == code
    assert [check["status"] for check in result.records] == ["ok", "skipped"]
    assert ("other programs hold about 70 GiB" in result.err) == (code == 2)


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
