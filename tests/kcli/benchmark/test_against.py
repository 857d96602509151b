"""`bench --against`, in real git checkouts."""

import random
import subprocess
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest

from kcli.benchmark import paired
from kcli.benchmark.clocks import Reading
from kcli.core import registry
from kcli.core.revision import Revision
from tests.support import ROOT

# The cost is reached through a torch operation and an import in a function: both must follow the side.
KERNEL = """
import torch
from tests.kcli import toy

@torch.library.custom_op("SPACE::run", mutates_args=())
def _run(x: torch.Tensor) -> torch.Tensor:
    from work import REPEATS, SCALE
    for _ in range(REPEATS):
        y = x.tanh()
    return y * SCALE

def provider(x):
    return torch.ops.SPACE.run(x)

plugin = toy.plugin({"ours": provider})
"""


def git(*words):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    return subprocess.check_output(["git", *identity, *words], text=True)


def work(repeats=1, scale=1):
    Path("work.py").write_text(f"REPEATS, SCALE = {repeats}, {scale}\n")


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(paired, "_SECONDS", 0.2)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    git("init", "-q")
    Path("mine.py").write_text(KERNEL.replace("SPACE", f"test_{uuid.uuid4().hex}"))

    def commit(**before):
        work(**before)
        git("add", "-A")
        git("commit", "-qm", "before")

    return commit


@pytest.mark.parametrize(
    ("before", "after", "verdict", "code"),
    [
        ({}, {"repeats": 60}, "slower", 1),
        ({"repeats": 60}, {}, "faster", 0),
        ({}, {"scale": 2}, "broken", 1),
        ({"scale": 2}, {}, "fixed", 0),
        ({"scale": None}, {}, "new", 2),
    ],
)
def test_verdicts_and_exit_codes(before, after, verdict, code, checkout, kcli):
    checkout(**before)
    work(**after)
    Path("staged").touch()
    git("add", "staged")
    status = git("status", "--porcelain")
    result = kcli("bench mine.py --against HEAD --format json")
    assert (result.code, [change["verdict"] for change in result.records]) == (code, [verdict])
    assert (git("status", "--porcelain"), git("stash", "list")) == (status, "")


def test_a_providers_file_is_raced_against_its_own_past(checkout, kcli):
    checkout()
    work(repeats=60)
    result = kcli("bench mine.py --provider mine.py --against HEAD")
    assert (result.code, "1 slower" in result.out, "mine.py on" in result.out) == (1, True, True)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("mine.py --against nothing", "'nothing', which is no revision"),
        ("mine.py --against=--help", "no revision"),
        ("untracked.py --against HEAD", "HEAD has no untracked.py"),
        ("borrowed.py --against HEAD", "has no older side"),
        ("mine.py --against HEAD --tag a", "no --tag"),
        ("mine.py --against HEAD --threshold 0.02", "write 0.02% or 2%"),
        ("mine.py --threshold 2%", "belongs to --against"),
    ],
)
def test_bad_input_gets_one_line(line, cause, checkout, kcli):
    Path("borrowed.py").write_text("from tests.kcli import toy\nplugin = toy.plugin()")
    checkout()
    Path("untracked.py").write_text("from mine import plugin")
    result = kcli(f"bench {line}")
    assert (result.code, result.out, len(result.err.splitlines())) == (2, "", 1)
    assert cause in result.err


def test_an_operation_that_both_sides_would_share_is_refused(checkout, kcli):
    Path("mine.py").write_text(Path("mine.py").read_text().replace('_op("', '_op("" + "'))
    checkout()
    result = kcli("bench mine.py --against HEAD")
    assert (result.code, "both sides would share" in result.err) == (2, True)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs the git checkout")
def test_a_built_in_kernel_has_two_sides(tmp_path):
    plugin, modules = registry.load("merge"), dict(sys.modules)
    old = Revision(plugin.entry, "HEAD", tmp_path).load().providers["kcli"].run
    assert Path(old.__globals__["Launch"].__call__.__code__.co_filename).is_relative_to(tmp_path)
    assert {name: sys.modules[name] for name in modules} == modules
    assert sys.modules["kcli"].kernels is modules["kcli.kernels"]


@pytest.mark.parametrize(
    ("factor", "verdict"), [(1, "same"), (1.02, "slower"), (0.98, "faster"), (1.01, "unclear")]
)
def test_pairs_cancel_a_drift_that_is_larger_than_the_change(factor, verdict):
    rng = random.Random(0)
    drift = [100 + 0.2 * turn for turn in range(60)]
    before, after = (
        SimpleNamespace(all_readings=[Reading(time * scale * rng.gauss(1, 0.003), 0) for time in drift])
        for scale in (1, factor)
    )
    ratio = paired.ratio_of(before, after)
    assert ratio.low < factor < ratio.high
    assert ratio.verdict(0.01) == verdict
