"""The words that rows are sorted by: statuses, roles and modes."""

from typing import Literal

Status = Literal["ok", "skipped", "missing", "unsupported", "wrong", "oom", "crashed", "timeout"]
Role = Literal["kernel", "variant", "peer", "floor"]

OWN_ROLES = ("kernel", "variant")
"""The code under test, which is held to the strict bound."""
RACED_ROLES = ("kernel", "peer")
"""Those that count in speed-ups."""
MODES = ("forward", "backward", "full")
SWEEP_MODES = ("token_length", "model_config")
FAULTS = ("wrong", "oom", "crashed", "timeout")
"""The statuses of a provider that was tried and failed."""


def is_failure(status: str, role: str) -> bool:
    """Whether this outcome makes a command exit with 1."""
    return status == "wrong" or (role in OWN_ROLES and status in FAULTS)
