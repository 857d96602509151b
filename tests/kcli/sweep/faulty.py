"""A plugin whose kernel fails in earnest, in the way that the case's `fault` names."""

import ctypes
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import triton
import triton.language as tl
from faulty_constants import SCALE

from kcli.api import Doubling, Plugin, Provider


@dataclass(frozen=True)
class Case:
    length: int = 8
    fault: str = "none"


@triton.jit
def wild_kernel(x_ptr, offset):
    tl.store(x_ptr + offset, 0.0)


def hang():
    Path(__file__).with_name("hanging.pid").write_text(str(os.getpid()))
    while not Path(__file__).with_name("healed").exists():
        time.sleep(0.05)


def inputs(case, device):
    if case.fault == "in-inputs":
        os.kill(os.getpid(), signal.SIGKILL)
    return {"x": torch.randn(case.length, 64, device=device), "fault": case.fault}


def kernel(x, fault):
    faults = {
        "first": lambda: print(end="."),  # which must not reach stdout
        "hang": hang,
        "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "exit": lambda: os._exit(3),
        "oom": lambda: x.new_empty(1 << 42),
        "raise": lambda: 1 / 0,
        "illegal": lambda: wild_kernel[(1,)](x, 1 << 44) if x.is_cuda else ctypes.string_at(8, 8),
        "slow": lambda: time.sleep(0.15),
    }
    faults.get(fault, int)()
    return x.tanh() * (1.5 if fault == "wrong" else SCALE)


def sound(x, fault):
    return x.tanh()


plugin = Plugin(
    case=Case,
    inputs=inputs,
    reference=sound,
    providers={"ours": kernel, "sound": sound, "absent": Provider(sound, requires="no_such_module")},
    bytes_moved=lambda case: 512 * case.length,
    verify_cases=[Case()],
    length_axis="length",
    sweep={"length": Doubling(8, 16)},
)
