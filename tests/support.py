"""What tests of several packages share."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kcli.api import Wrong
from kcli.correctness.closeness import STRICT, measure

ROOT = Path(__file__).parents[1]
TIMEOUT_SECONDS = 500  # for a process that a test starts
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
DTYPES = [torch.float16, torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]


def upcast(value):
    return value.detach().double() if isinstance(value, torch.Tensor) and value.is_floating_point() else value


def compare(name, result, truth, yardstick, bound):
    """One draw, which no further ones can save."""
    errors = measure(name, result, truth, yardstick, bound)
    if errors.complaint:
        raise Wrong(errors.complaint)
    return 1 - errors.excess


def assert_right(results, truths, yardsticks):
    """By the rule that `kcli verify` uses."""
    for position, (result, truth, yardstick) in enumerate(zip(results, truths, yardsticks, strict=True)):
        assert (result.shape, result.dtype) == (yardstick.shape, yardstick.dtype)
        compare(f"result {position}", result.detach(), truth.detach(), yardstick.detach(), STRICT)


def scrambled(tensor, random):
    """Equal values in a slice of a wider tensor whose axes lie in a random order."""
    order = random.sample(range(tensor.ndim), tensor.ndim)
    filler = torch.nan if tensor.is_floating_point() else 0
    wide = tensor.new_full([2 * tensor.shape[axis] + 1 for axis in order], filler)
    view = wide.permute([order.index(axis) for axis in range(tensor.ndim)])
    steps = [random.choice((1, 2)) for _ in range(tensor.ndim)]
    window = tuple(slice(1, 1 + step * size, step) for step, size in zip(steps, tensor.shape, strict=True))
    return view[window].copy_(tensor)


def fresh_environment(**variables):
    """For a process in which nothing has turned the interpreter on."""
    return {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | variables


def run_python(*args, **variables):
    command, environment = [sys.executable, "-P", *map(str, args)], fresh_environment(**variables)
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, check=False, timeout=TIMEOUT_SECONDS
    )


def torchrun(ranks, script, *args, **variables):
    command = ("-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}", script, *args)
    process = run_python(*command, **variables)
    assert process.returncode == 0, process.stdout + process.stderr[-3000:]
    return process.stdout
