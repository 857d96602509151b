"""Which cases a sweep takes, how far memory lets it go, who takes each, and which it skips."""

import dataclasses
import itertools
import os
import time
from pathlib import Path

import pytest
import torch

from kcli.api import Doubling, Provider
from kcli.benchmark.bench import Settings
from kcli.core import machine, registry
from kcli.core.errors import InputError
from kcli.core.models import MODELS
from kcli.core.providers import load_providers
from kcli.core.registry import LoadedPlugin
from kcli.results import read_results
from kcli.results.schema import to_rows
from kcli.results.store import RunWriter
from kcli.sweep import probe, ranks
from kcli.sweep.messages import Ready
from kcli.sweep.plan import Request, plan
from kcli.sweep.resume import Finished
from tests.kcli import toy
from tests.support import DEVICE

GPU = torch.device("cuda")


def planned(kernel, *fields, **request):
    found = plan(registry.load(kernel), Request(**request), GPU, print)
    return [tuple(getattr(case, field) for field in fields) for series in found for case in series.cases]


def test_the_default_sweeps():
    assert planned("decode", "kv_len") == [(256,), (512,), (1024,), (2048,), (4096,), (8192,)]
    (series,) = plan(registry.load("mta"), Request(), GPU, print)
    assert (series.cases[0].seq_len, series.grows) == (32, True)
    assert len(planned("merge")) < 10
    assert len(set(planned("merge", "tokens", "heads", "head_dim", "dtype", grid="vllm"))) == 648


def test_one_value_changes_the_default_sweep_and_a_list_replaces_it():
    assert planned("decode", "dtype", typed={"dtype": ["bf16"]}) == [("bf16",)] * 6
    assert planned("decode", "kv_len", typed={"kv_len": [7]}) == [(7,)]
    typed = {"kv_len": [5, 3], "batch": [1, 2], "dtype": ["fp16", "fp32"]}
    assert sorted(planned("decode", *typed, typed=typed)) == sorted(itertools.product(*typed.values()))
    assert len(planned("decode", typed={"batch": [1, 2]})) == 2
    assert len(planned("decode", typed={"batch": [1, 2]}, grid="default")) == 12


def test_an_invalid_combination_is_left_out_and_named(capsys):
    typed = {"heads": [28, 32], "kv_heads": [4, 8]}
    assert sorted(planned("decode", *typed, typed=typed)) == [(28, 4), (32, 4), (32, 8)]
    assert "left out 1 invalid case(s)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("request_fields", "first", "last"),
    [
        ({"sweep_mode": "token_length"}, (16, 128), (16, 8192)),
        ({"models": [MODELS["llama_2_7b"]], "typed": {"batch": [3]}}, (3, 128), (3, 4096)),
        ({"scale_dim": "B", "typed": {"kv_len": [100]}}, (1, 100), (256, 100)),
        ({"scale_dim": "BT"}, (1, 128), (256, 8192)),
        ({"scale_dim": "BT", "total_tokens": 40000}, (1, 128), (4, 8192)),
    ],
)
def test_token_length_doubles(request_fields, first, last):
    shapes = planned("decode", "batch", "kv_len", **request_fields)
    assert (shapes[0], shapes[-1]) == (first, last)
    assert all(2 * a * b == c * d for (a, b), (c, d) in itertools.pairwise(shapes))


def test_model_config_takes_each_of_the_kernels_models_at_one_shape():
    fields = ("batch", "kv_len", "heads", "kv_heads", "dtype")
    assert planned("decode", *fields, sweep_mode="model_config") == [
        (1, 2048, heads, kv_heads, "bf16")
        for heads, kv_heads in ((32, 32), (32, 8), (28, 4), (40, 8), (64, 8))
    ]
    assert planned("mla", "heads", sweep_mode="model_config") == [(16,), (128,)]
    assert set(planned("mla", "heads", sweep_mode="token_length")) == {(16,)}
    assert set(planned("decode", "batch", "kv_len", sweep_mode="model_config", total_tokens=16384)) == {
        (4, 4096)
    }
    assert len(set(planned("mta", "channels", "groups", sweep_mode="model_config"))) == 7
    assert set(planned("merge", "tokens", sweep_mode="model_config", total_tokens=16384)) == {(16384,)}


def test_a_plugin_that_says_little_still_has_a_default_sweep():
    def cases(**fields):
        (series,) = plan(LoadedPlugin("toy", toy.plugin(**fields)), Request(), GPU, print)
        return series.cases

    assert [case.width for case in cases(length_axis="width")] == [4, 8, 16, 32, 64]
    assert cases() == [toy.Case()]
    with pytest.raises(ValueError, match="lenght is named as an axis"):
        toy.plugin(sweep={"lenght": [1]})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sweep", "name a kernel"),
        ("sweep decode --kv-len 256,-5", "--kv-len is -5"),
        ("sweep decode --kv-len 256,,512", "--kv-len is ''"),
        ("sweep decode --heads 28 --kv-heads 8", "does not divide"),
        ("sweep decode --sweep-mode model_config --kv-heads 8", "with qwen2.5_7b, --kv-heads is 8"),
        ("sweep merge --grid vlm", "did you mean 'vllm'?"),
        ("sweep merge --grid vllm --bt 4", "--grid names its own cases"),
        ("sweep merge --scale-dim B", "merge has no batch"),
        ("sweep decode --scale-dim L", "choices: T, B, BT"),
        ("sweep decode --sweep-mode models", "model_config"),
        ("sweep decode --model llama_3_7b", "did you mean 'llama_"),
        ("sweep decode --bt 0", "--bt is '0'"),
        ("sweep decode --bt 100", "the first case has 2048 tokens"),
        ("sweep decode --timeout nan", "positive number of seconds"),
    ],
)
def test_a_bad_sweep_gets_one_line_and_stores_nothing(kcli, line, message):
    result = kcli(line)
    assert (result.code, result.out, len(result.err.splitlines())) == (2, "", 1)
    assert message in result.err
    assert not Path(os.environ["KCLI_RESULTS"]).exists()


def test_a_huge_grid_is_refused_at_once(kcli):
    values = ",".join(map(str, range(1, 1001)))
    kcli("sweep decode --help")
    start = time.perf_counter()
    result = kcli(f"sweep decode --batch {values} --kv-len {values} --heads {values}")
    assert (result.code, time.perf_counter() - start < 2) == (2, True)
    assert "1,000,000,000 cases" in result.err


@pytest.mark.parametrize(("quadratic", "last"), [(False, 1 << 17), (True, 1 << 11)])
def test_the_probe_extrapolates_from_small_cases_to_the_free_memory(monkeypatch, quadratic, last):
    drawn = []

    def inputs(case, device):
        drawn.append(case.rows)
        return {"x": torch.randn(case.rows, case.rows if quadratic else case.width, device=device)}

    # Four copies of an input and an output take 256 MiB or 128 MiB at `last`, and over 300 beyond it.
    monkeypatch.setattr(machine, "free_memory", lambda device: 300 << 20)
    plugin = toy.plugin(inputs=inputs, length_axis="rows", quadratic=quadratic, part=lambda case, given: None)
    cases = [toy.Case(rows) for rows in Doubling(4)]
    bound = probe.find_bound(LoadedPlugin("toy", plugin), cases, Settings("run", DEVICE))
    assert (cases[bound.fitting - 1].rows, bound.needed) == (last, 512 << 20)
    assert max(drawn) <= last // 4


def test_the_probe_counts_a_truth_that_is_computed_whole(monkeypatch):
    monkeypatch.setattr(machine, "free_memory", lambda device: 300 << 20)
    cases = [toy.Case(rows) for rows in Doubling(4)]
    bound = probe.find_bound(
        LoadedPlugin("toy", toy.plugin(length_axis="rows")), cases, Settings("run", DEVICE)
    )
    assert cases[bound.fitting - 1].rows == 1 << 16


@pytest.mark.parametrize(
    ("variables", "gpus", "rank", "device"),
    [
        ("", 8, (0, 1), "cuda:0"),
        ("RANK=11 WORLD_SIZE=16 LOCAL_RANK=3", 8, (11, 16), "cuda:3"),
        ("SLURM_PROCID=5 SLURM_NTASKS=8 SLURM_LOCALID=1 SLURM_JOB_ID=9 SLURM_STEP_ID=0", 4, (5, 8), "cuda:1"),
        ("SLURM_PROCID=1 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=1", 1, (1, 2), "cuda:0"),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0 SLURM_JOB_ID=9", 8, (0, 1), "cuda:0"),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=8 SLURM_STEP_ID=0 SLURM_PTY_PORT=41023", 8, (0, 1), "cuda:0"),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_ID=9 SLURM_STEP_ID=4294967290", 8, (0, 1), "cuda:0"),
        ("SLURM_PROCID=1 SLURM_NTASKS=2 RANK=7 WORLD_SIZE=8 LOCAL_RANK=3", 4, (7, 8), "cuda:3"),
        ("RANK=1 WORLD_SIZE=2 LOCAL_RANK=1", 0, (1, 2), "auto"),
        ("RANK=1 WORLD_SIZE=2 LOCAL_RANK=1", 1, None, "a GPU of its own"),
        ("RANK=2 WORLD_SIZE=2", 1, None, "RANK is '2'"),
    ],
)
def test_a_rank_finds_its_share_and_its_device(monkeypatch, variables, gpus, rank, device):
    monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in variables.split()))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    if rank:
        assert (ranks.this_rank()[:2], ranks.own_device("auto", ranks.this_rank())) == (rank, device)
    else:
        with pytest.raises(InputError, match=device):
            ranks.own_device("auto", ranks.this_rank())


@pytest.mark.parametrize(
    ("newer", "settings", "is_skipped"),
    [
        ({}, {}, True),
        ({}, {"tag": "other"}, False),
        ({}, {"seed": 1}, False),
        ({"status": "wrong"}, {}, True),
        ({"status": "crashed"}, {}, False),
        ({"status": "timeout"}, {}, False),
        ({"status": "missing"}, {}, False),
        ({"extra": {"input_files": {"qkv": "another size"}}}, {}, False),
        ({"versions": {"triton": "1.0"}}, {}, False),
        ({"extra": {"code": "an edit, since undone"}}, {}, False),
        ({"extra": {"code": "an edit"}, "device": "another"}, {}, True),
    ],
)
def test_a_race_is_skipped_only_if_its_newest_rows_stand(bench, newer, settings, is_skipped):
    plugin = toy.plugin({"ours": toy.reference, "absent": Provider(toy.reference, requires="no_such_module")})
    bench(plugin)
    folder = Path(os.environ["KCLI_RESULTS"])
    row = to_rows(read_results(folder))[0]
    later = row.timestamp.replace(year=row.timestamp.year + 1)
    newer = newer | {"extra": row.extra | newer.get("extra", {})}
    RunWriter(folder).add([dataclasses.replace(row, row_id="newer", timestamp=later, **newer)])
    ready = Ready(row.device, row.timing_method, row.extra["code"])
    finished = Finished(folder, "toy", Settings("run", DEVICE, **settings), ready)
    assert bool(finished.rows(toy.Case(), None, None, "forward", load_providers(plugin))) == is_skipped
    assert not finished.rows(toy.Case(9), None, None, "forward", load_providers(plugin))
