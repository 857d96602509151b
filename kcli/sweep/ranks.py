"""This process's place among those that torchrun or Slurm started."""

import contextlib
import math
import os
import time
from typing import NamedTuple

import torch
from torch.distributed import DistError, TCPStore  # type: ignore[attr-defined]

from kcli.core.errors import InputError

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # salloc's shell has such a number


class Rank(NamedTuple):
    number: int = 0
    size: int = 1
    local: int = 0


def this_rank() -> Rank:
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
    elif "SLURM_PROCID" in os.environ and not _is_slurm_shell():
        size = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in os.environ else "SLURM_NTASKS"
        names = ("SLURM_PROCID", size, "SLURM_LOCALID")
    else:
        return Rank()
    texts = [os.environ.get(name, str(default)) for name, default in zip(names, Rank(), strict=True)]
    if not all(text.strip().isdecimal() for text in texts) or int(texts[0]) >= int(texts[1]):
        found = ", ".join(f"{name} is {text!r}" for name, text in zip(names, texts, strict=True))
        raise InputError(f"the environment names no valid rank: {found}")
    return Rank(*map(int, texts))


def _is_slurm_shell() -> bool:
    """A batch script or a terminal is one process, though Slurm calls it task 0 of many."""
    step = os.environ.get("SLURM_STEP_ID", "")
    is_batch_script = "SLURM_JOB_ID" in os.environ and not step
    is_special = step.isdecimal() and int(step) >= _FIRST_SPECIAL_STEP
    return is_batch_script or is_special or any(name.startswith("SLURM_PTY_") for name in os.environ)


def own_device(name: str, rank: Rank) -> str:
    """`name`, with this rank's GPU in place of any GPU."""
    gpus = torch.cuda.device_count()
    if name.strip().lower() not in ("auto", "cuda", "gpu") or not gpus:
        return name
    if gpus == 1 and "SLURM_LOCALID" in os.environ and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) == 1:
        return "cuda:0"  # Slurm has hidden the other tasks' GPUs
    if rank.local >= gpus:
        raise InputError(f"local rank {rank.local} needs a GPU of its own, but PyTorch sees {gpus}")
    return f"cuda:{rank.local}"


def wait_for_the_others(rank: Rank) -> None:
    """torchrun kills every rank as soon as one exits with an error, as a rank with a failed case does."""
    if rank.size == 1 or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return
    key = f"kcli/finished/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
    with contextlib.suppress(DistError):  # the store is gone once the others are
        store = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        everyone = math.ceil(store.add(key, 1) / rank.size) * rank.size  # a script may sweep several times
        while store.add(key, 0) < everyone:
            time.sleep(0.2)
