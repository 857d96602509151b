"""Plugins and providers in plain files, and keeping a failure's tensors."""

import shlex
import sys
from pathlib import Path

import pytest
import torch

from kcli.core import registry
from tests.kcli import toy
from tests.support import ROOT

PLUGIN = """
from tests.kcli import toy
from beside import run
plugin = toy.plugin({"ours": run, "peer": toy.reference})
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("beside.py").write_text("def run(x): return x.tanh()")
    Path("mine.py").write_text(PLUGIN)


@pytest.mark.parametrize("name", ["mine.py", "decode.py", "json.py", "my kernel, v1.2.py"])
def test_a_file_is_a_kernel_whatever_its_name(name, kcli):
    Path(name).write_text(PLUGIN)
    rows = kcli("bench --format json", f"./{name}", "--rows", "3").records
    assert [(row["kernel"], row["status"], row["params"]["rows"]) for row in rows] == [(name, "ok", 3)] * 2


def test_a_worker_loads_the_files_though_a_neighbour_is_named_like_a_library(kcli):
    Path("rival.py").write_text("def provider(x): return x.tanh()")
    Path("random.py").touch()
    sys.path.append(str(ROOT))  # for the toy
    rows = kcli("sweep mine.py --provider rival.py --rows 2,3 --sample-time 0.01 --format json").records
    assert [(row["provider"], row["status"]) for row in rows] == [
        (n, "ok") for n in ("ours", "peer", "rival.py")
    ] * 2


def test_its_rows_are_found_by_its_path_or_its_stem(kcli, tmp_path):
    kcli("bench mine.py")
    for name in ("mine", tmp_path / "mine.py"):
        assert len(kcli(f"results show --kernel {name} --format json").records) == 2


def test_an_edit_beside_the_file_changes_its_code():
    before = registry.load("mine.py").code
    Path("beside.py").write_text("def run(x): return x")
    assert registry.load("mine.py").code != before


def test_a_file_adds_a_provider_to_all_or_to_those_named(kcli):
    Path("rival.py").write_text("def provider(x): return x.tanh()")
    for typed, raced in (("rival.py", ["ours", "peer", "rival.py"]), ("ours,rival.py", ["ours", "rival.py"])):
        assert [
            row["provider"] for row in kcli(f"bench mine.py --provider {typed} --format json").records
        ] == raced


def test_a_failure_is_repeated_from_any_folder_and_its_tensors_are_kept(kcli, tmp_path, monkeypatch):
    Path("rival.py").write_text("def provider(x): return x.tanh() + (len(x) == 3)")
    Path("cases.csv").write_text("rows\n2\n3\n")
    right, wrong = kcli(
        "verify mine.py --provider rival.py --cases cases.csv --save kept --format json"
    ).records
    assert (right["saved"], wrong["status"], list(Path("kept").iterdir())) == (
        None,
        "wrong",
        [Path(wrong["saved"])],
    )
    saved = torch.load(wrong["saved"])
    x = saved["inputs"]["x"]
    assert (x.shape, saved["reason"]) == ((3, 64), wrong["reason"])
    assert torch.equal(saved["results"]["out"], x.tanh() + 1)
    assert torch.equal(saved["truth"]["out"], x.double().tanh())
    monkeypatch.chdir("/")
    assert kcli("", *shlex.split(wrong["repeat"])[1:]).code == 1


def test_a_crash_keeps_its_inputs(install, kcli):
    install(toy=toy.plugin({"ours": lambda x: 1 / 0}))
    saved = torch.load(kcli("verify toy --dtype fp32 --save kept --format json").records[0]["saved"])
    assert (saved["results"], saved["inputs"]["x"].shape) == ({}, (8, 64))


@pytest.mark.parametrize(
    ("line", "source", "cause"),
    [
        ("verify absent.py", "", "there is no file 'absent.py'"),
        ("verify mine", "", "did you mean the file mine.py?"),
        ("verify bad.py", "x = 1", "it defines no `plugin`"),
        ("verify bad.py", "plugin = 1", "not a kcli.api.Plugin"),
        ("verify bad.py", "def", "SyntaxError"),
        ("bench mine.py --provider bad.py", "x = 1", "it defines no `provider`"),
        ("bench mine.py --provider bad.py", "provider = 1", "not a function"),
        ("bench --all --provider bad.py", "", "needs the KERNEL"),
        ("verify mine.py --save bad.py", "", "it is a file"),
        ("tune mine.py", "", "has no space"),
        ("bench mine.py --timing graph --device cpu", "", "needs a GPU"),
    ],
)
def test_bad_input_gets_one_line(line, source, cause, kcli, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0" if torch.cuda.is_available() else "1")  # undone afterwards
    Path("bad.py").write_text(source)
    result = kcli(line)
    assert (result.code, result.out, len(result.err.splitlines())) == (2, "", 1)
    assert cause in result.err
