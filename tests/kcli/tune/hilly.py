"""A plugin whose time, and whose faults, follow its config."""

import os
import time
from dataclasses import dataclass
from typing import NamedTuple

import torch

from kcli.api import Plugin
from kcli.benchmark import clocks, paired
from kcli.core.streams import hold_stream
from kcli.kernels import configured

clocks.CpuClock.cache_bytes, paired._SECONDS = 1 << 20, 0.3


class Config(NamedTuple):
    tile: int = 16
    stages: int = 1
    hazard: str = "none"


@dataclass(frozen=True)
class Case:
    rows: int = 8
    width: int = 8


def config_for(x):
    return configured(Config(), x.device, rows=len(x))


def kernel(x):
    config = config_for(x)
    if config.hazard == "exit":
        os._exit(3)
    # The best lies beyond two steps that each lose. The wrong one is the fastest.
    milliseconds = {(16, 1): 8, (32, 2): 2}.get(config[:2], 14) * (config.hazard != "wrong")
    hold_stream(100 * milliseconds) if x.is_cuda else time.sleep(milliseconds / 1000)
    return x.tanh() + (config.hazard == "wrong" or (x.shape[1] % 2 and config.tile == 32))


plugin = Plugin(
    case=Case,
    inputs=lambda case, device: {"x": torch.randn(case.rows, case.width, device=device)},
    reference=lambda x: x.tanh(),
    providers={"ours": kernel},
    verify_cases=[Case(), Case(rows=9, width=7)],
    space={Config: {"tile": [16, 32], "stages": [1, 2], "hazard": ["none", "wrong"]}},
)
