"""The toolkit's one door to the kernels' configs and stored winners.

Importing this imports Triton, so the device must have been chosen.
"""

import hashlib

import torch

from kcli.api import Plugin, Space
from kcli.kernels.runtime import device as devices
from kcli.kernels.runtime import winners
from kcli.kernels.runtime.config import Site, check_fields, override, watched_sites

__all__ = [
    "Site",
    "check_fields",
    "devices",
    "override",
    "space_of",
    "watched_sites",
    "winners",
    "winners_hash",
]


def space_of(spec: Plugin[object], device: torch.device) -> Space:
    return spec.space(device) if callable(spec.space) else spec.space


def winners_hash(spec: Plugin[object], device: torch.device) -> str | None:
    folder = winners.chosen_folder()
    found = [
        winner[:3]
        for config_type in (space_of(spec, device) if folder else ())
        for winner in winners.usable_winners(winners.winners_file(folder or "", config_type, device))
        if winner.config == winners.type_name(config_type)
    ]
    return hashlib.sha256(repr(found).encode()).hexdigest()[:8] if found else None
