"""The harness against providers that are wrong, slow, cached, mutating or raising."""

import contextlib
import gc
import itertools
import os
import time
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl

from kcli.api import Provider, Unsupported
from kcli.benchmark import clocks, environment, turns
from kcli.results import read_results
from tests.kcli import toy
from tests.support import DEVICE, run_python


def slow(x):
    if x.is_cuda:
        torch.cuda._sleep(20_000_000)
    else:
        time.sleep(0.01)
    return x.tanh()


def cached(key, hand_out):
    results = {}
    return lambda x: hand_out(results.setdefault(key(x), x.tanh()))


def right_for(calls):
    count = itertools.count()
    return lambda x: x.tanh() * (next(count) < calls)


def raising(error):
    def provider(x):
        raise error

    return provider


def leaves_last_row(x):
    x.tanh()  # its freed buffer is the next one that `empty` hands out
    out = torch.empty_like(x)
    out[:-1] = x[:-1].tanh()
    return out


FAULTY = {
    "scaled": (lambda: lambda x: x.tanh() * 1.03, "wrong", "error"),
    "other dtype": (lambda: lambda x: x.tanh().double(), "wrong", "float64"),
    "other shape": (lambda: lambda x: x.tanh()[None], "wrong", "[1, 8, 64]"),
    "no result": (lambda: lambda x: None, "wrong", "out is missing"),
    "mutating": (lambda: lambda x: x.tanh_(), "wrong", "changed its input x"),
    "keeps its result": (lambda: cached(lambda x: x.sum().item(), lambda out: out), "wrong", "rerun"),
    "cached by shape": (lambda: cached(lambda x: x.shape, torch.clone), "wrong", "after timing"),
    "cached by address": (lambda: cached(torch.Tensor.data_ptr, torch.clone), "wrong", "after timing"),
    "right at first": (lambda: right_for(5), "wrong", "after timing"),
    "raising": (lambda: raising(KeyError("boom")), "crashed", "KeyError: 'boom'"),
    "exiting": (lambda: raising(SystemExit(0)), "crashed", "SystemExit"),
    "greedy": (lambda: lambda x: x.new_empty(1 << 42), "oom", "memory"),
    "unsupported": (lambda: raising(Unsupported("no odd rows")), "unsupported", "no odd rows"),
    "missing": (lambda: Provider(toy.reference, requires="no_such_module"), "missing", "no_such_module"),
    "cannot be looked up": (lambda: Provider(toy.reference, requires="no_such.part"), "crashed", "no_such"),
}


@pytest.mark.parametrize("role", ["kernel", "peer"])
@pytest.mark.parametrize("fault", FAULTY)
def test_a_faulty_provider_gets_a_reason_and_no_time_and_stops_no_other(bench, fault, role):
    make, status, reason = FAULTY[fault]
    providers = [("faulty", make()), ("sound", toy.reference)]
    code, rows = bench(toy.plugin(dict(providers if role == "kernel" else reversed(providers))))
    assert (rows["faulty"]["status"], rows["faulty"]["median_us"]) == (status, None)
    assert reason in rows["faulty"]["reason"]
    assert rows["sound"]["median_us"] > 0
    assert rows["sound"]["speedup"] is None
    assert code == (status == "wrong" or (role == "kernel" and status in ("crashed", "oom")))
    assert sorted(read_results(os.environ["KCLI_RESULTS"])["status"]) == sorted([status, "ok"])


def test_a_wrong_row_holds_the_command_that_repeats_its_check(bench, kcli):
    _, rows = bench(toy.plugin({"ours": toy.reference, "peer": lambda x: x + 0}), "--rows 3 --seed 5")
    again = kcli(rows["peer"]["extra"]["repeat"].removeprefix("kcli ") + " --format json")
    assert [check["reason"] for check in again.records] == [rows["peer"]["reason"]]


def test_an_unwritten_row_is_not_saved_by_a_recycled_buffer(bench):
    _, rows = bench(toy.plugin({"ours": leaves_last_row}))
    assert "non-finite values out of place in 64 element(s); first at [7, 0]" in rows["ours"]["reason"]


def test_only_the_kernel_under_test_must_be_exact_and_repeat_its_bits(bench):
    def jitter(size):
        return lambda x: x.tanh() * (1 + size * torch.randn_like(x))

    _, rows = bench(toy.plugin({"ours": jitter(1e-7), "peer": jitter(1e-4)}))
    assert "other bits on a rerun" in rows["ours"]["reason"]
    assert rows["peer"]["status"] == "ok"
    assert "is allowed" in bench(toy.plugin({"ours": jitter(1e-4)}))[1]["ours"]["reason"]


def test_speedup_is_over_the_best_other_provider_and_never_the_floor(bench):
    providers = {
        "ours": slow,
        "fast": toy.reference,
        "slow": slow,
        "floor": Provider(lambda x: x + 0, floor=True),
    }
    code, rows = bench(toy.plugin(providers))
    median = {name: row["median_us"] for name, row in rows.items()}
    assert code == 0
    assert median["ours"] > 5_000
    assert rows["ours"]["speedup"] == median["fast"] / median["ours"] < 0.2
    assert rows["fast"]["speedup"] == min(median["ours"], median["slow"]) / median["fast"]
    assert rows["floor"]["speedup"] is None
    assert rows["ours"]["p20_us"] <= median["ours"] <= rows["ours"]["p80_us"]
    assert rows["ours"]["gb_per_s"] == pytest.approx(2 * 8 * 64 * 4 / median["ours"] / 1e3)


def test_the_table_says_how_near_the_floor_the_kernel_is(install, kcli):
    install(
        toy=toy.plugin(
            {"ours": slow, "peer": slow, "copy": Provider(torch.clone, lambda x: {"input": x}, floor=True)}
        )
    )
    out = kcli("bench toy").out
    assert "ours runs at 0.0" in out
    assert out.count("× the speed of copy.") == 1


def test_providers_take_turns_on_the_same_rotating_inputs(bench):
    calls = []

    def recording(name):
        return lambda x: calls.append((name, x.data_ptr())) or x.tanh()

    _, rows = bench(toy.plugin({name: recording(name) for name in "ab"}))
    turns = len(list(itertools.groupby(name for name, _ in calls)))
    assert turns > len(rows["a"]["samples_us"]) >= 5
    assert (
        len({address for name, address in calls if name == "a"} & {a for name, a in calls if name == "b"})
        > 16
    )


def test_preparing_is_not_timed(bench):
    def prepare(x):
        return {"x": slow(x) * 0 + x}

    _, rows = bench(toy.plugin({"ours": Provider(toy.reference, prepare)}))
    assert rows["ours"]["median_us"] < 2000


def test_a_library_is_represented_by_its_fastest_right_path(bench):
    paths = {"slow": Provider(slow), "fast": Provider(toy.reference), "wrong": Provider(lambda x: x + 0)}
    _, rows = bench(toy.plugin({"ours": slow, "library": paths}))
    assert rows["library"]["extra"]["path"] == "fast"
    assert rows["library"]["extra"]["paths"]["wrong"].startswith("wrong")


def test_a_figure_above_the_ceiling_is_flagged(bench):
    assert "above-ceiling" in bench(toy.plugin(flops=lambda case: 10**15))[1]["ours"]["flags"]
    assert "above-ceiling" not in bench(toy.plugin(flops=lambda case: 1))[1]["ours"]["flags"]


@pytest.mark.parametrize(
    ("mode", "passes"),
    [("forward", {"forward"}), ("backward", {"backward"}), ("full", {"forward", "backward"})],
)
def test_each_mode_times_its_own_passes(bench, monkeypatch, mode, passes):
    ran, timed, issue = [], set(), clocks.issue

    def provider(x):
        ran.append("forward")
        out = x.tanh()
        out.register_hook(lambda gradient: ran.append("backward"))
        return out

    def watchedissue(calls, keep):
        ran.clear()
        host_us = issue(calls, keep)
        timed.update(ran)
        return host_us

    monkeypatch.setattr(clocks, "issue", watchedissue)
    assert bench(toy.plugin({"ours": provider}, gradients=("x",)), f"--mode {mode}")[0] == 0
    assert timed == passes


def test_each_case_is_compiled_afresh(install, kcli):
    compiled = Provider(lambda x: x.tanh() * torch.compiler.is_compiling(), compile=True)
    install(toy=toy.plugin({"ours": toy.reference, "compiled": compiled}))
    with torch._dynamo.config.patch(recompile_limit=1), torch.compiler.set_stance(force_backend="eager"):
        results = [kcli(f"bench toy --format json --rows {rows}") for rows in (3, 4, 5)]
    assert [result.records[1]["status"] for result in results] == ["ok"] * 3


@triton.jit
def copy_kernel(x_ptr, out_ptr):
    offsets = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(out_ptr + offsets, tl.load(x_ptr + offsets))


def undeclared_triton(x):
    out = torch.empty_like(x)
    copy_kernel[(len(x),)](x, out)
    return out.tanh()


@pytest.mark.no_gpu
def test_the_interpreter_is_never_timed_nor_trusted_with_bf16(bench, kcli, without_compiling):
    code, rows = bench(toy.plugin({"ours": undeclared_triton, "torch": toy.reference}))
    assert (code, rows["ours"]["status"], rows["torch"]["status"]) == (0, "skipped", "ok")
    assert "interpreter" in rows["ours"]["reason"]
    assert [check["status"] for check in kcli("verify toy --format json").records] == ["ok", "ok", "skipped"]


def test_an_interrupt_keeps_what_was_measured(install, kcli):
    def interrupted_in_backward(x):
        out = x.tanh()
        out.register_hook(raising(KeyboardInterrupt()))
        return out

    install(toy=toy.plugin({"ours": interrupted_in_backward}, gradients=("x",)))
    result = kcli("bench toy")
    assert result.code == 130
    assert "toy forward" in result.out
    assert read_results(os.environ["KCLI_RESULTS"])["mode"].to_list() == ["forward"]


@pytest.mark.parametrize("bytes_moved", [None, lambda case: case.rows * case.width * 8])
@pytest.mark.parametrize("command", ["bench", "verify"])
def test_a_case_too_large_for_memory_is_refused_in_a_line(install, kcli, command, bytes_moved):
    install(toy=toy.plugin(bytes_moved=bytes_moved))
    result = kcli(f"{command} toy --rows 1m --width 1m")
    assert (result.code, result.out) == (2, "")
    assert "too large" in result.err.splitlines()[-1]


@pytest.mark.no_gpu
def test_many_allocations_that_each_fit_do_not_exhaust_the_machine(bench):
    def hoard(x):
        return [torch.empty(1 << 28) for _ in range(4096)]

    assert bench(toy.plugin({"ours": toy.reference, "hoarder": hoard}))[1]["hoarder"]["status"] == "oom"


def test_garbage_from_before_a_call_does_not_hide_its_memory(monkeypatch):
    allocated = [0]

    class Block:
        def __init__(self, size):
            self.size, self.cycle = size, self
            allocated.append(allocated[-1] + size)

        def __del__(self):
            allocated.append(allocated[-1] - self.size)

    def call():
        return [[] for _ in range(2 * gc.get_threshold()[0])], Block(10)  # enough to start the collector

    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda device: None)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: allocated[-1])
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device: max(allocated))
    gc.collect()
    Block(100)
    assert clocks.CudaClock.peak_memory(SimpleNamespace(device=None), call) == 10
    assert gc.isenabled()


@pytest.mark.gpu
def test_host_time_and_waiting_are_told_apart_from_device_time(bench):
    def dawdling(x):
        time.sleep(0.0005)
        return x.tanh()

    def waiting(x):
        torch.cuda.synchronize()
        return x.tanh()

    _, rows = bench(toy.plugin({"ours": dawdling, "waiting": waiting}))
    assert rows["ours"]["host_us"] > 500
    assert "launch-gaps" not in rows["ours"]["flags"]
    assert "launch-gaps" in rows["waiting"]["flags"]
    assert rows["ours"]["peak_memory_bytes"] == 8 * 64 * 4
    assert rows["ours"]["device"] == torch.cuda.get_device_name(DEVICE)


@pytest.mark.gpu
def test_an_illegal_access_is_blamed_on_its_provider():
    script = """
import sys, types, torch
from kcli.core import entry_points
from kcli.cli.app import main
from tests.kcli import toy
plugin = toy.plugin({"ours": toy.reference, "wild": lambda x: x[torch.full((8,), 99, device=x.device)]})
entry_points.installed = lambda: {"toy": types.SimpleNamespace(name="toy", load=lambda: plugin)}
sys.exit(main(["bench", "toy"]))
"""
    root = os.pathsep.join([os.environ.get("PYTHONPATH", ""), str(toy.__file__).rsplit("/tests/", 1)[0]])
    process = run_python("-c", script, PYTHONPATH=root)
    assert process.returncode == 1
    stored = read_results(os.environ["KCLI_RESULTS"])
    assert dict(stored.select("provider", "status").rows()) == {"ours": "skipped", "wild": "crashed"}


def test_a_variant_is_held_to_the_kernels_bound_and_counts_in_no_speedup(bench, kcli):
    providers = {
        "ours": slow,
        "quick": Provider(toy.reference, variant=True),
        "rough": Provider(lambda x: x.tanh() * 1.0001, variant=True),
        "peer": slow,
    }
    _, rows = bench(toy.plugin(providers))
    assert (rows["quick"]["role"], rows["quick"]["speedup"], rows["rough"]["status"]) == (
        "variant",
        None,
        "wrong",
    )
    assert rows["ours"]["speedup"] == rows["peer"]["median_us"] / rows["ours"]["median_us"]
    assert "× the speed of quick" in kcli("results show").out


def test_two_runs_on_one_card_take_turns(bench, monkeypatch):
    monkeypatch.setattr(environment, "card_id", lambda device: f"of {os.getpid()}")
    other = contextlib.ExitStack()
    other.enter_context(turns.own_turn(DEVICE, pytest.fail))
    events = []

    def wait(seconds):
        events.append("waited")
        other.close()

    monkeypatch.setattr(turns, "time", SimpleNamespace(sleep=wait))
    assert bench(toy.plugin({"ours": lambda x: events.append("ran") or x.tanh()}))[0] == 0
    assert events[:2] == ["waited", "ran"]
