"""`kcli new`, providers from other packages, and the page that teaches both."""

import importlib.util
import json
import os
import re
import shlex
import site
import sys
from importlib.metadata import EntryPoint
from pathlib import Path
from types import SimpleNamespace

import pytest

from kcli.api import Provider, Stage
from kcli.cli import new
from kcli.core import entry_points, registry
from kcli.core.errors import InputError
from tests.kcli import toy
from tests.support import DEVICE, ROOT, run_python

PAGE = (ROOT / "docs/toolkit/plugins.md").read_text()


def follow(heading, folder, monkeypatch, kcli):
    """Saves the files that a section shows, and runs its commands. Returns a runner for more."""
    section = PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    monkeypatch.chdir(folder)
    (folder / "sitecustomize.py").write_text(f"import site; site.addsitedir({str(folder / 'site')!r})")
    # pip installs beside the environment under test, and from nowhere else.
    pip = ["--target", "site", "--no-deps", "--no-index", "--no-build-isolation"]
    search_path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))

    def run(line):
        words = shlex.split(line)
        if words[0] == "kcli":  # in this process, which has imported torch
            site.addsitedir(str(folder / "site"))
            importlib.invalidate_caches()
            result = kcli("", *words[1:])
            assert result.code == 0, f"{line}\n{result.out}\n{result.err}"
            return result.out
        result = run_python("-m", *words, *(pip if words[0] == "pip" else []), PYTHONPATH=search_path)
        assert result.returncode == 0, f"{line}\n{result.stdout}\n{result.stderr}"
        return result.stdout

    printed = []
    for language, text in re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL):
        if language == "sh":
            printed += [(line, run(line)) for line in text.splitlines()]
        else:
            path = folder / text.splitlines()[0].removeprefix("# ")
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)
    return SimpleNamespace(printed=dict(printed), run=run)


def test_the_page_starts_a_kernel(tmp_path, monkeypatch, kcli):
    user = follow("Start a kernel", tmp_path, monkeypatch, kcli)
    assert "my-norm" in user.printed["kcli list"]
    assert "no-weight" in user.printed["kcli verify my-norm --audit"]
    assert "3 passed" in user.printed["pytest my-norm"]
    assert list(tmp_path.glob("results/**/my-norm*.png"))


@pytest.mark.parametrize(
    ("right", "wrong"), [(" + eps", ""), ("tl.sum(x * x)", "tl.sum((x * x).to(tl.float16))")]
)
def test_the_starters_cases_catch_a_careless_edit(
    right, wrong, tmp_path, monkeypatch, kcli, install, without_compiling
):
    monkeypatch.chdir(tmp_path)
    kcli("new edited")
    monkeypatch.syspath_prepend(tmp_path / "edited/src")
    kernel = tmp_path / "edited/src/edited/kernel.py"
    kernel.write_text(kernel.read_text().replace(right, wrong))
    install(edited=importlib.import_module("edited.plugin").plugin)
    for name in [name for name in sys.modules if name.split(".")[0] == "edited"]:
        del sys.modules[name]
    checks = kcli("verify edited --format json").records
    assert {check["params"]["dtype"] for check in checks if check["status"] == "wrong"} >= {"fp16", "fp32"}


@pytest.mark.parametrize("tile", ["256", "1024"])
def test_the_starters_decoder_fails_without_rescaling(tile, tmp_path, monkeypatch, kcli, without_compiling):
    monkeypatch.chdir(tmp_path)
    kcli("new unscaled --template provider")
    source = Path("unscaled/src/unscaled/kernel.py").read_text()
    Path("edited.py").write_text(source.replace("128", tile).replace("acc * decay", "acc"))
    checks = kcli("verify decode --provider edited.py --dtype fp16 --format json").records
    assert "wrong" in {check["status"] for check in checks}


@pytest.mark.parametrize(("edit", "status"), [("grad * normal", "ok"), ("grad * x", "wrong")])
def test_the_backward_starters_gradients_are_checked(edit, status, tmp_path, monkeypatch, kcli):
    monkeypatch.chdir(tmp_path)
    kcli(f"new trained_{status} --template Backward")
    package = Path(f"trained_{status}/src/trained_{status}")
    source = (package / "backward.py").read_text()
    (package / "backward.py").write_text(source.replace("+= grad * normal", f"+= {edit}"))
    checks = kcli(f"verify {package}/plugin.py --dtype fp16 --width 64 --format json").records
    assert checks[1]["status"] == status
    assert status == "ok" or "weight.grad" in checks[1]["reason"]


def test_the_docs_install_editable():
    """Or else a benchmark after an edit times the old code."""
    pages = "".join(path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")))
    assert re.findall(r'pip install "?\.', pages) == []


def test_the_page_races_two_files(tmp_path, monkeypatch, kcli):
    (table,) = follow("One file", tmp_path, monkeypatch, kcli).printed.values()
    assert re.findall(r"^(\S+) +\d.*×$", table, re.MULTILINE) == ["mine", "rival.py"]


def test_the_page_adds_a_decoder(tmp_path, monkeypatch, kcli):
    user = follow("Race your decoder against ours", tmp_path, monkeypatch, kcli)
    assert re.search(r"provider mine: \d+ ok", user.printed["kcli verify decode --provider mine"])
    assert "1 passed" in user.printed["pytest mine"]
    rows = {row["provider"]: row for row in json.loads(user.run("kcli results show --format json"))}
    assert rows["mine"]["role"] == "peer"
    assert rows["mine"]["status"] == ("ok" if DEVICE.type == "cuda" else "skipped")


@pytest.mark.no_gpu
@pytest.mark.parametrize("template", ["kernel", "backward", "provider"])
@pytest.mark.parametrize("name", ["My_Norm2", "zz", "a" * 40])
def test_a_new_package_is_clean_code_under_any_name(name, template, tmp_path, monkeypatch, kcli):
    monkeypatch.chdir(tmp_path)
    assert kcli("new", name, "--template", template).code == 0
    assert (tmp_path / name / "src" / name.lower() / "kernel.py").is_file()
    monkeypatch.chdir(name)
    for command in (["check", "--select", "E,F,I,B"], ["format", "--check"]):
        result = run_python("-m", "ruff", *command, "--no-cache")
        assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        *[(bad, "must be like") for bad in ("", " ", "2x", "a b", "a/b", "../a", "a.b", "a--b", "a_", "é")],
        ("a" * 300, "at most 40"),
        ("class", "keyword"),
        ("json", "Python module"),
        ("kcli", "Python module"),
        ("Torch", "installed package"),
        ("kcli_kernels", "installed package"),
        ("Merge_States", "installed kernel"),
    ],
)
def test_a_bad_name_is_refused(name, cause, tmp_path, monkeypatch, kcli):
    monkeypatch.chdir(tmp_path)
    result = kcli("new", name)
    assert (result.code, list(tmp_path.iterdir())) == (2, [])
    assert cause in result.err


@pytest.mark.parametrize("make", [Path.mkdir, Path.touch, lambda path: path.symlink_to("nowhere")])
def test_whatever_has_the_name_is_left_alone(make, tmp_path, monkeypatch, kcli):
    monkeypatch.chdir(tmp_path)
    make(tmp_path / "mine")
    result = kcli("new mine")
    assert (result.code, list(tmp_path.rglob("*"))) == (2, [tmp_path / "mine"])
    assert "exists" in result.err


def test_a_failed_write_leaves_nothing(tmp_path, monkeypatch, kcli):
    def full_disk(path, content):
        raise InputError("no space left")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(new, "write_file", full_disk)
    assert (kcli("new mine").code, list(tmp_path.iterdir())) == (2, [])


@pytest.fixture
def add(tmp_path, monkeypatch):
    """Registers a provider, given the source of its module."""
    entries = []
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(entry_points, "added_providers", lambda: entries)

    def add(name, source):
        (tmp_path / "added.py").write_text(f"from tests.kcli import toy\n{source}")
        entries.append(EntryPoint(name, "added:provider", entry_points.PROVIDER_GROUP))

    yield add
    sys.modules.pop("added", None)


@pytest.mark.parametrize(("factor", "status"), [(1, "ok"), (2, "wrong")])
def test_an_added_provider_is_checked_before_it_is_timed(factor, status, add, bench):
    add("Toy.added", f"provider = lambda **inputs: toy.plugin().reference(**inputs) * {factor}")
    _, rows = bench(toy.plugin(), "--mode forward")
    assert (rows["added"]["role"], rows["added"]["status"]) == ("peer", status)
    assert (rows["added"]["median_us"] is not None) == (status == "ok")


def test_a_provider_can_join_one_stage(add, install):
    whole = toy.plugin()
    piece = Stage(
        inputs=whole.inputs, reference=whole.reference, providers={"own": Provider(whole.reference)}
    )
    install(toy=toy.plugin(stages={"piece": piece}))
    add("toy.piece.added", "provider = toy.plugin().reference")
    stages = registry.load("toy").stages
    assert list(stages["piece"].providers) == ["own", "added"]
    assert "added" not in stages[None].providers


def test_an_edit_to_an_added_provider_changes_the_code(add, install, tmp_path):
    install(toy=toy.plugin())
    add("toy.added", "provider = toy.plugin().reference")
    before = registry.load("toy").code
    (tmp_path / "added.py").write_text("provider = print")
    assert registry.load("toy").code != before


@pytest.mark.parametrize(
    ("name", "source", "cause"),
    [
        ("toy.added", "import no_such", "No module named 'no_such'"),
        ("toy.added", "raise SystemExit(3)", "SystemExit"),
        ("toy.added", "provider = 3", "not a function"),
        ("toy.added", "provider = {}", "not a function"),
        ("toy", "provider = print", "KERNEL.PROVIDER"),
        ("toy.piece.added", "provider = print", "unknown stage 'piece'"),
        ("tyo.added", "provider = print", "did you mean 'toy'"),
        (f"toy.{next(iter(toy.plugin().providers)).upper()}", "provider = print", "already a provider"),
    ],
)
def test_a_provider_that_cannot_be_added_stops_nothing(name, source, cause, add, install, kcli):
    install(toy=toy.plugin())
    add(name, source)
    (note,) = [row["note"] for row in kcli("list --format json").records if row["status"] == "broken"]
    assert cause in note
    result = kcli("verify toy")
    assert (result.code, result.err.count(cause)) == (0, int(name.startswith("toy")))
