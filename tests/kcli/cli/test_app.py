import csv
import dataclasses
import io
import os
import re
import sys
import tomllib

import pytest

from kcli.results import read_results
from tests.kcli import toy
from tests.support import ROOT, run_python


@pytest.mark.parametrize("args", [["--help"], [], ["tune", "--help"]])
def test_help_does_not_import_torch(args):
    process = run_python("-X", "importtime", "-m", "kcli", *args)
    assert (process.returncode, process.stdout[:6]) == (0, "Usage:")
    assert not re.search(r"\| +(torch|polars)$", process.stderr, re.MULTILINE)


def test_a_cases_fields_are_options_with_help(install, kcli):
    install(toy=toy.plugin())
    assert re.search(r"--rows N +Rows \[of\] x\. +\[default: 8\]", kcli("bench toy --help").out)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("verify decod", "did you mean 'decode'?"),
        ("bench nothing --kv-len 4", "unknown kernel 'nothing'"),
        ("bench", "name a kernel (decode, merge, merge-states, mla, mta, mta-attention,"),
        ("bnech", "bnech"),
        ("bench decode --kv-len -5", "--kv-len is -5, but must be at least 1"),
        ("bench decode --kv-len 256,1024", "one value"),
        ("bench decode --kvlen 4", "--kv-len"),
        ("bench decode --kv-len", "--kv-len"),
        ("bench decode --heads 28 --kv-heads 8", "--kv-heads is 8, which does not divide --heads 28"),
        ("verify decode --heads 28 --kv-heads 8", "--kv-heads is 8, which does not divide --heads 28"),
        ("bench decode --dtype int8", "choices: fp16, bf16, fp32"),
        ("bench decode --provider flashinfr", "did you mean 'flashinfer'?"),
        ("bench decode --mode backward", "decode has no gradients"),
        ("bench decode --format xml", "unknown format 'xml'"),
        ("bench decode --device cuda:99", "CUDA device"),
        ("bench decode --device tpu", "--device is 'tpu'"),
        ("bench decode --seed -1", "--seed"),
        ("bench decode --results /proc/no/such", "cannot write results to '/proc/no/such'"),
        ("bench decode --results /dev/null", "it is a file"),
        ("bench decode --kv-len 1024m", "too large for memory"),
        ("bench decode --batch 99999999999999999999 --lengths random", "too large for memory"),
        ("bench mta --seq-len 1m", "too large for memory"),
        ("bench mta --groups 3", "--groups is 3"),
        ("bench mta --kernel-size 6x11", "1025x1024 output"),
        ("verify mta --audit --provider eager", "--audit"),
    ],
)
def test_bad_input_gets_one_line(kcli, line, message):
    result = kcli(line)
    assert (result.code, result.out, len(result.err.splitlines())) == (2, "", 1)
    assert message in result.err


def test_only_debug_shows_a_traceback(install, kcli):
    install(toy=toy.plugin(reference=lambda x: 1 / 0))
    plain, debug = kcli("bench toy"), kcli("--debug bench toy")
    assert (plain.code, plain.err.splitlines()) == (1, [debug.err.splitlines()[-1]])
    assert "ZeroDivisionError" in plain.err
    assert "Traceback" in debug.err


@dataclasses.dataclass(frozen=True)
class Switchable(toy.Case):
    use_bias: bool = True


@pytest.mark.parametrize(
    ("line", "use_bias"),
    [
        ("toy --rows 1k --no-use-bias --dtype HALF", False),
        ("--rows=1024 --dtype float16 --use_bias False TOY", False),
        ("--no-use-bias toy --dtype=fp16 --rows 1K", False),
        ("--use-bias toy --dtype fp16 --rows 1024", True),
        ("toy --use-bias --rows 1024 --dtype torch.float16", True),
    ],
)
def test_ways_to_type_one_case(install, kcli, line, use_bias):
    install(toy=toy.plugin(case=Switchable, verify_cases=[Switchable(use_bias=not use_bias)]))
    (check,) = kcli(f"verify --format JSON {line}").records
    assert check["params"] == {"rows": 1024, "width": 64, "dtype": "fp16", "use_bias": use_bias}


def test_a_field_that_collides_with_a_common_option_is_refused(install, kcli):
    colliding = dataclasses.make_dataclass("Case", [("tag", int, 0)], frozen=True)
    install(toy=toy.plugin(case=colliding, verify_cases=[colliding()]))
    result = kcli("verify toy")
    assert result.code == 2
    assert "field tag collides" in result.err


def test_every_format_keeps_text_as_text_and_noise_off_stdout(install, kcli):
    tag, name = "=1+[bold]|é", "[red]a|b"
    install(toy=toy.plugin({name: lambda x: print("noise") or x.tanh()}))
    outputs = {
        form: kcli(f"bench toy --format {form} --tag", tag) for form in ("table", "markdown", "json", "csv")
    }
    assert not any("noise" in output.out for output in outputs.values())
    assert tag in outputs["table"].out and name in outputs["table"].out
    assert r"| \[red\]a\|b |" in outputs["markdown"].out
    assert outputs["json"].records[0]["tag"] == tag
    (record,) = csv.DictReader(io.StringIO(outputs["csv"].out))
    assert (record["tag"], record["provider"]) == ("'" + tag, name)
    assert read_results(os.environ["KCLI_RESULTS"])["tag"].to_list() == [tag] * 4


def test_tables_fit_80_columns(install, kcli):
    install(toy=toy.plugin({"a-provider-with-a-very-long-name" * 2: toy.reference, "other": lambda x: 1 / 0}))
    for line in ("list", "verify", "verify --audit", "bench toy"):
        assert 0 < max(map(len, kcli(line).out.splitlines())) <= 80


def test_bench_all_goes_on_after_a_case_that_is_too_large(install, kcli):
    cases = [toy.Case(2**40), toy.Case(3)]
    install(first=toy.plugin(bench_cases=cases, cpu_bench_cases=cases), second=toy.plugin())
    result = kcli("bench --all --format json")
    assert (result.code, [row["kernel"] for row in result.records]) == (2, ["first", "second"])


def test_a_plugin_works_from_its_entry_point_beside_a_broken_one(tmp_path, monkeypatch, kcli):
    (tmp_path / "my_norm.py").write_text("from tests.kcli import toy\nplugin = toy.plugin()")
    metadata = tmp_path / "my_norm-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: my-norm\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        "[kcli.plugins]\nrms-norm = my_norm:plugin\nbad = no_such:plugin\n"
    )
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])

    listed = {(row["kernel"], row["status"]): row["note"] for row in kcli("list --format json").records}
    assert "No module named 'no_such'" in listed["bad", "broken"]
    assert ("rms-norm", "available") in listed
    assert (kcli("verify rms-norm").code, kcli("verify bad").code) == (0, 2)


def test_one_broken_plugin_stops_no_other(install, kcli):
    install(bad="not a plugin", toy=toy.plugin())
    result = kcli("verify --format json")
    assert (result.code, {check["status"] for check in result.records}) == (1, {"ok"})
    assert "plugin bad" in result.err


def test_every_package_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    inits = [path for top in ("kcli", "kernels", "references") for path in (ROOT / top).rglob("__init__.py")]
    found = [".".join(path.parent.relative_to(ROOT).parts) for path in inits]
    assert sorted(listed) == sorted(name if name.startswith("kcli") else f"kcli.{name}" for name in found)


def imports_torch(process):
    return bool(re.search(r"\| +torch$", process.stderr, re.MULTILINE))


@pytest.mark.parametrize(
    ("args", "printed"), [(["bench", "decod"], "did you mean"), (["--version"], "kcli 0.")]
)
def test_a_typo_and_the_version_are_answered_without_torch(args, printed):
    process = run_python("-X", "importtime", "-m", "kcli", *args)
    assert printed in process.stdout + process.stderr
    assert not imports_torch(process)


def test_the_list_is_kept_until_a_plugin_is_edited_or_installed(tmp_path):
    (site := tmp_path / "site").mkdir()
    (metadata := site / "mine-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: mine\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[kcli.plugins]\nmine = mine:plugin\n")
    (site / "mine.py").write_text(
        "import dataclasses\nfrom kcli.plugins import merge\n"
        "plugin = dataclasses.replace(merge.plugin, summary='the first')"
    )
    variables = {"PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": "1", "XDG_CACHE_HOME": str(tmp_path)}
    first, second = (run_python("-X", "importtime", "-m", "kcli", "list", **variables) for _ in range(2))
    assert (imports_torch(first), imports_torch(second), second.stdout) == (True, False, first.stdout)
    assert "the first" in second.stdout
    # With torch unusable, a list that is made anew fails at once.
    anew = "import sys; sys.modules['torch._C'] = None; import kcli.__main__"
    assert run_python("-c", anew, "list", **variables).returncode == 0
    for changed in (site / "mine.py", site):
        times = changed.stat()
        os.utime(changed, (1, 1))
        assert "torch._C" in run_python("-c", anew, "list", **variables).stderr
        os.utime(changed, ns=(times.st_atime_ns, times.st_mtime_ns))


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("kcli tu", ["tune"]),
        ("kcli verify to", ["toy"]),
        ("kcli bench toy --wi", ["--width"]),
        ("kcli bench no --ag", ["--against"]),
    ],
)
def test_a_shell_gets_commands_kernels_and_fields(line, offered, install, kcli, monkeypatch, capsys):
    install(toy=toy.plugin())
    monkeypatch.setenv("_KCLI_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", line)
    monkeypatch.setenv("COMP_CWORD", str(line.count(" ")))
    with pytest.raises(SystemExit):
        kcli("")
    assert capsys.readouterr().out.split() == offered


@pytest.mark.parametrize("command", ["verify", "bench"])
@pytest.mark.parametrize("field", ["threshold", "cases", "save", "timing", "against"])
def test_a_field_keeps_an_option_that_kcli_gained_later(command, field, install, kcli):
    case = dataclasses.make_dataclass("Case", [(field, int, 0)], bases=(toy.Case,), frozen=True)
    case.__module__ = __name__
    install(toy=toy.plugin(case=case, verify_cases=[case()]))
    assert kcli(f"{command} toy --{field} 7 --format json").records[0]["params"][field] == 7


def test_a_heading_has_the_sizes_and_what_is_not_a_default(install, kcli):
    fields = [("bias", bool, True), ("layout", str, "plain"), ("cap", float | None, 5.0), ("padding", int, 0)]
    case = dataclasses.make_dataclass("Case", fields, bases=(toy.Case,), frozen=True)
    case.__module__ = __name__
    install(toy=toy.plugin(case=case, verify_cases=[case()]))
    assert kcli("bench toy").out.splitlines()[1] == "rows=8 width=64 dtype=fp32"
    assert kcli("bench toy --no-bias --cap none").out.splitlines()[1].endswith("fp32 bias=false cap=none")
    assert kcli("results show").out.splitlines()[1] == "bias=false cap=none dtype=fp32 rows=8 width=64"
