import importlib.util
import json

import pytest
import torch

from kcli.contenders import contenders
from kcli.correctness.trial import Trial
from kcli.plugins import decode, mta
from tests.support import DEVICE, run_python


@pytest.mark.parametrize("kernel", ["decode", "mta"])
def test_verify_needs_no_setting_up(kernel):
    process = run_python("-m", "kcli", "verify", kernel, "--format", "json")
    assert process.returncode == 0, process.stdout + process.stderr
    checks = json.loads(process.stdout)
    passed = {check["params"]["dtype"] for check in checks if check["status"] == "ok"}
    if torch.cuda.is_available():
        assert {check["status"] for check in checks} == {"ok"}
    else:
        assert passed == {"fp16", "fp32"}
        assert "interpreter" in process.stderr
        assert all("left for a GPU" in check["reason"] for check in checks if check["status"] != "ok")


@pytest.mark.parametrize("kernel", ["decode", "mta"])
def test_the_audit_passes(kcli, kernel):
    findings = kcli(f"verify {kernel} --audit --format json").records
    assert {(finding["dtype"], finding["status"]) for finding in findings} == {
        (dtype, "caught") for dtype in ("fp16", "bf16", "fp32")
    }


@pytest.mark.parametrize(
    "line",
    [
        "decode --batch 3 --kv-len 100 --lengths random --kv-heads 4 --provider kcli,eager,sdpa-unpaged",
        "mta --seq-len 32 --provider kcli,eager",
        "mta --seq-len 16 --padding 4 --provider eager",
        "mta --seq-len 16 --no-causal-conv --provider eager",
    ],
)
def test_bench(kcli, line):
    for row in kcli(f"bench {line} --format json").records:
        interpreted = row["provider"] == "kcli" and DEVICE.type == "cpu"
        assert row["status"] == ("skipped" if interpreted else "ok"), row["reason"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("module", "line"),
    [
        ("flashinfer", "decode --kv-len 1000 --lengths random --provider flashinfer"),
        ("colossalai", "decode --kv-len 1000 --lengths random --provider colossalai"),
        ("liger_kernel", "mta --seq-len 100 --provider liger"),
    ],
)
def test_installed_peers_are_called_rightly(kcli, module, line):
    if not importlib.util.find_spec(module):
        pytest.skip(f"{module} is not installed")
    assert {row["status"] for row in kcli(f"bench {line} --format json").records} == {"ok"}


@pytest.mark.parametrize(
    ("package", "case"),
    [
        (decode, decode.case.Case(5, 70, 6, 3, 16, 8, "fp32", "random", return_lse=True)),
        (decode, decode.case.Case(3, 70, 6, 3, 16, 8, "fp32", "edges")),
        (mta, mta.case.Case(2, 150, dtype="fp32")),
        (mta, mta.case.Case(2, 150, kernel_size=4, padding=0, dtype="fp32", causal_conv=False)),
        (mta, mta.case.Case(2, 150, padding=7, dtype="fp32")),
        (mta, mta.case.Case(2, 150, padding=7, dtype="fp32", causal_conv=False)),
        (mta, mta.case.Case(1, 20, dtype="fp32")),
    ],
)
def test_the_truth_of_a_part_is_that_part_of_the_truth(monkeypatch, package, case):
    monkeypatch.setitem(package.inputs._WHOLE_CHECK_ELEMENTS, DEVICE.type, 0)
    plugin = package.plugin
    trial = Trial(plugin, case, DEVICE, 0, backward=bool(plugin.gradients))
    (eager,) = contenders(plugin, ["eager"])
    assert trial.check(eager).part
