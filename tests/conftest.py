import gc
import os
from pathlib import Path

import pytest
import torch

from kcli.core import interpreter

_STARTUP = str(Path(__file__).with_name("startup"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), _STARTUP]))

# Before anything imports Triton.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    _quick_interpreter = interpreter.quick()
    _quick_interpreter.__enter__()


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all that the imports made


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report leaks at exit


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("no_gpu") and torch.cuda.is_available():
        pytest.skip("tests a machine without a GPU")


@pytest.fixture(autouse=True)
def seeded_and_tidy(tmp_path, monkeypatch):
    monkeypatch.setenv("KCLI_RESULTS", str(tmp_path / "results"))
    monkeypatch.setenv("KCLI_TUNED", str(tmp_path / "tuned"))
    torch.manual_seed(0)
    yield
    if torch.cuda.is_available():
        torch.cuda.empty_cache()  # the workers share one GPU
