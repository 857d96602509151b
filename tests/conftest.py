import dataclasses
import gc
import os

import pytest
import torch

# Before anything imports Triton.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    # The interpreter computes an overflow check for every integer operation, and then drops it.
    interpreter_builder.options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)

    # It also patches `tl` anew for each device function, which the launch has done. That is 40% of its time.
    def call_device_function(self, *args, patch_and_call=InterpretedFunction.__call__, **kwargs):
        if self.fn.__globals__.get("tl") is tl:
            return self.rewrite()(*args, **kwargs)
        return patch_and_call(self, *args, **kwargs)

    InterpretedFunction.__call__ = call_device_function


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
    torch.manual_seed(0)
    yield
    if torch.cuda.is_available():
        torch.cuda.empty_cache()  # the workers share one GPU
