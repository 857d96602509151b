import contextlib

import pytest
import torch

from kcli.kernels.mta.layer import backward, forward, operands
from kcli.kernels.mta.layer.config import BandConfig
from kcli.kernels.runtime.config import override


@pytest.fixture
def workspace(monkeypatch):
    """Sets the workspace's size, and fills it with NaN, so that reading what was never written shows."""

    def poisoned(*arguments):
        plan, buffers = operands.workspace(*arguments)
        return plan, [buffer.fill_(torch.nan) for buffer in buffers]

    for module in (forward, backward):
        monkeypatch.setattr(module, "workspace", poisoned)
    with contextlib.ExitStack() as stack:
        yield lambda size, rows: stack.enter_context(
            override(BandConfig, workspace_bytes=size, min_rows=rows)
        )
