"""The words that rows are sorted by: statuses, roles and modes."""

from typing import Literal

Status = Literal["ok", "skipped", "missing", "unsupported", "wrong", "oom", "crashed", "timeout"]
Role = Literal["kernel", "peer", "floor"]

MODES = ("forward", "backward", "full")
SWEEP_MODES = ("token_length", "model_config")
FAULTS = ("wrong", "oom", "crashed", "timeout")
"""The statuses of a provider that was tried and failed."""


def is_failure(status: str, role: str) -> bool:
    """Whether this outcome makes a command exit with 1."""
    return status == "wrong" or (role == "kernel" and status in FAULTS)
