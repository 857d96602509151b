"""Sweeps with real worker processes, over an installed plugin that really fails."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import polars as pl
import pytest
import torch

from kcli.results import read_results

# The sweeps that are stopped, or run as ranks, are processes of their own, and start workers anew.
pytestmark = pytest.mark.usefixtures("forked_workers")

QUICK = "--sample-time 0.01 --format json"


@pytest.fixture
def package(tmp_path, monkeypatch):
    folder = tmp_path / "site"
    (metadata := folder / "faulty-1.0.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: faulty\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[kcli.plugins]\nfaulty = faulty:plugin\n")
    shutil.copy(Path(__file__).with_name("faulty.py"), folder)
    (folder / "faulty_constants.py").write_text("SCALE = 1\n")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")]))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    yield folder
    for module in ("faulty", "faulty_constants"):
        sys.modules.pop(module, None)


def stored():
    return read_results(os.environ["KCLI_RESULTS"])


def outcomes(provider):
    rows = (
        stored()
        .filter(provider=provider)
        .select(pl.col("params").str.json_path_match("$.fault"), "status", "reason")
    )
    return {fault: (status, reason) for fault, status, reason in rows.rows()}


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def is_running(pid):
    try:
        return "State:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.parametrize(
    "expected",
    [
        {
            "kill": ("crashed", "signal 9"),
            "oom": ("oom", "memory"),
            "raise": ("crashed", "ZeroDivisionError"),
            "wrong": ("wrong", "error"),
            "exit": ("crashed", "code 3"),
        },
        {"illegal": ("crashed", "illegal memory access" if torch.cuda.is_available() else "signal 11")},
        {"hang": ("timeout", "no progress in 6 s")},
    ],
    ids=["deaths", "illegal access", "hang"],
)
def test_a_fault_costs_its_provider_one_case(package, kcli, expected):
    limit = "--timeout 6" if "hang" in expected else ""
    result = kcli(f"sweep faulty --fault first,{','.join(expected)},last {limit} {QUICK}")
    assert (result.code, len(result.records)) == (1, 3 * (len(expected) + 2))
    ours = outcomes("ours")
    for fault, (status, reason) in (expected | {"first": ("ok", ""), "last": ("ok", "")}).items():
        assert ours[fault][0] == status, ours[fault]
        assert reason in (ours[fault][1] or "")
    assert {status for status, _ in outcomes("sound").values()} == {"ok"}
    if "hang" in expected:
        assert not is_running((package / "hanging.pid").read_text())


def test_a_death_outside_the_providers_is_recorded_for_all_that_would_have_run(package, kcli):
    assert kcli(f"sweep faulty --fault in-inputs,none {QUICK}").code == 1
    statuses = [outcomes(provider)["in-inputs"][0] for provider in ("ours", "sound", "absent")]
    assert (statuses, outcomes("ours")["none"][0]) == (["crashed", "crashed", "missing"], "ok")


def test_cases_too_large_for_memory_are_recorded_once(package, kcli):
    result = kcli(f"sweep faulty --length 65536m,8 {QUICK}")
    assert [row["status"] for row in result.records if row["provider"] == "ours"] == ["oom", "ok"]
    assert "too large for memory" in result.records[0]["reason"]


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_sweep_keeps_its_rows_leaves_no_worker_and_resumes(package, kcli, sent):
    line = f"sweep faulty --fault first,hang,last {QUICK}"
    # A job in the background inherits an ignored SIGINT.
    program = "import signal, sys; signal.signal(2, signal.default_int_handler); import kcli.__main__"
    with subprocess.Popen(
        [sys.executable, "-P", "-c", program, *line.split()], stdout=subprocess.PIPE
    ) as sweep:
        try:
            wait_until(lambda: (package / "hanging.pid").exists() and (package / "hanging.pid").read_text())
        finally:
            sweep.send_signal(sent)
        out, _ = sweep.communicate(timeout=60)
    wait_until(lambda: not is_running((package / "hanging.pid").read_text()))
    kept = stored()["row_id"].to_list()
    assert list(outcomes("ours")) == ["first"]
    if sent != signal.SIGKILL:
        assert (sweep.returncode, [row["row_id"] for row in json.loads(out)]) == (130, kept)
    if sent != signal.SIGTERM:
        (package / "healed").touch()
        result = kcli(line)
        assert (result.code, len(result.records), len(stored())) == (0, 9, 9)
        assert [row["row_id"] for row in result.records[:3]] == kept


def test_only_a_change_of_source_or_overwrite_measures_again(package, kcli):
    def rows_after(options=""):
        assert kcli(f"sweep faulty {QUICK} {options}").code == 0
        return len(stored())

    assert [rows_after(), rows_after(), rows_after("--overwrite")] == [6, 6, 12]
    (package / "faulty_constants.py").write_text("SCALE = 1.0\n")
    assert rows_after() == 18


def test_two_ranks_share_the_cases_and_a_failure_in_one_does_not_stop_the_other(package):
    # Rank 0 is done at once, and fails. Rank 1 takes seconds more.
    launch = [
        sys.executable,
        "-P",
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node",
        "2",
        "-m",
    ]
    line = f"kcli sweep faulty --device cpu --fault wrong,slow,third,fourth,fifth --tag=both {QUICK}"
    process = subprocess.run(
        [*launch, *line.split()], capture_output=True, text=True, check=False, timeout=300
    )
    assert process.returncode == 1, process.stderr
    shares = (
        stored().filter(provider="sound", status="ok", tag="both").group_by("run_id", maintain_order=True)
    )
    faults = shares.agg(pl.col("params").str.json_path_match("$.fault"))["params"].to_list()
    assert sorted(faults) == [["slow", "fourth"], ["wrong", "third", "fifth"]], process.stderr


def test_a_built_in_kernel_sweeps_over_models_into_a_report(kcli, tmp_path):
    line = "sweep merge --sweep-mode model_config --bt 16 --model qwen2.5_7b,llama_3_8b"
    result = kcli(f"{line} --provider eager --sample-time 0.01 --format markdown")
    assert result.code == 0
    table = [row.split(" | ")[0] for row in result.out.splitlines() if row.startswith("|")]
    assert table == ["| model", "| :--", "| llama_3_8b", "| qwen2.5_7b"]
    assert kcli("report").code == 0
    assert "(report/merge_speed_forward_model_config.png)" in (tmp_path / "results/report.md").read_text()
