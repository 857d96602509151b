from types import SimpleNamespace

import numpy
import pytest
import torch
import triton

from kcli.cli.app import main
from kcli.kernels.runtime import device
from tests.support import run_python


def test_cpu_tensors_without_the_interpreter_are_refused_not_emulated():
    call = "import torch, kcli.kernels as k; k.MultiTokenAttention(1, 1, 1)(torch.zeros(1, 1, 2, 2))"
    error = run_python("-c", call).stderr.splitlines()[-1]
    assert "scores is on cpu" in error
    assert "TRITON_INTERPRET=1" in error
    assert "kcli.references" in error


@pytest.mark.parametrize(
    ("hip", "capability", "message"),
    [
        ("7.0", (9, 4), "q is on an AMD GPU, and the kernels do not support ROCm"),
        (None, (7, 5), "Tesla T4, whose sm_75"),
    ],
)
def test_an_unsupported_gpu_gets_one_line(monkeypatch, hip, capability, message):
    monkeypatch.setattr(device, "INTERPRETING", False)
    monkeypatch.setattr(device, "_why_unsupported", device._why_unsupported.__wrapped__)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Tesla T4")
    with pytest.raises(RuntimeError, match=message) as caught:
        device.launch_guard("q", SimpleNamespace(is_cuda=True, get_device=int))
    assert "\n" not in str(caught.value)


def test_the_interpreter_refuses_bf16(monkeypatch):
    monkeypatch.setattr(device, "INTERPRETING", True)
    monkeypatch.setattr(numpy, "__version__", "2.3.0")
    with pytest.raises(RuntimeError, match="q is bf16"):
        device.launch_guard("q", torch.zeros(1, dtype=torch.bfloat16))


def test_the_interpreter_names_the_pair_of_versions_that_fails(monkeypatch):
    monkeypatch.setattr(device, "INTERPRETING", True)
    monkeypatch.setattr(triton, "__version__", "3.6.0")
    monkeypatch.setattr(numpy, "__version__", "2.4.1")
    with pytest.raises(RuntimeError, match=r"numpy<2\.4"):
        device.launch_guard("q", torch.zeros(1))


@pytest.mark.no_gpu
def test_verify_names_that_pair_before_it_checks_anything(monkeypatch, capsys):
    monkeypatch.setattr(triton, "__version__", "3.6.0")
    monkeypatch.setattr(numpy, "__version__", "2.4.1")
    assert main(["verify", "merge"]) == 2
    assert "numpy<2.4" in capsys.readouterr().err
