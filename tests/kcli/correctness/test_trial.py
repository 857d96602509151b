"""Wrong kernels that a careless check passes, and right ones that it fails."""

import collections
import dataclasses
import math
import sys
import weakref

import pytest
import torch

from kcli.api import Part, Provider, Wrong
from kcli.core.compat import full_precision
from kcli.core.providers import load_providers
from kcli.correctness import runs
from kcli.correctness.trial import Trial
from tests.kcli import toy
from tests.support import DEVICE


def rows(inputs, first, end, **more):
    where = slice(first, end)
    return Part(
        f"rows {first} to {end}", inputs | {"x": inputs["x"][where]}, {"out": where, "x": where}, **more
    )


def last_row(case, inputs):
    return rows(inputs, case.rows - 1, case.rows)


def last_row_and_cover(case, inputs):
    cover = [rows(inputs, first, first + 16) for first in range(0, case.rows, 16)]
    return dataclasses.replace(last_row(case, inputs), cover=lambda: cover)


def scaled(x, weight):
    return x.tanh() * weight


def large(provider, part, dtype="bf16", **changes):
    def inputs(case, device):
        x = toy.inputs(case, device)["x"]
        return {"x": x, "weight": torch.randn_like(x[0])}

    fields = {"inputs": inputs, "reference": scaled, "gradients": ("x", "weight")} | changes
    return toy.plugin({"ours": provider}, part=part, verify_cases=[toy.Case(64, 64, dtype)], **fields)


def spoiling_early_rows(factor):
    return lambda x, weight: torch.cat([scaled(x[:16], weight) * factor, scaled(x[16:], weight)])


@pytest.mark.parametrize("part", [last_row, last_row_and_cover])
@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
@pytest.mark.parametrize(
    ("provider", "reason"),
    [
        (scaled, None),
        (spoiling_early_rows(math.nan), "weight.grad has non-finite"),
        (spoiling_early_rows(0), "out in"),
        (spoiling_early_rows(1.1), "out in"),
        (lambda x, weight: scaled(torch.cat([x[:16].detach(), x[16:]]), weight), "x.grad in all of it"),
        (
            lambda x, weight: torch.cat([scaled(x[:32], weight.detach()), scaled(x[32:], weight)]),
            "weight.grad in",
        ),
    ],
)
def test_all_of_a_large_result_is_checked(verify, provider, reason, dtype, part):
    check = verify(large(provider, part, dtype))
    assert reason in check["reason"] if reason else check["checked_part"] == "rows 63 to 64"


@pytest.mark.parametrize(
    ("factor", "reason"), [(1, None), (math.nan, "NaN outside"), (math.inf, "inf outside")]
)
def test_a_result_is_scanned_where_no_whole_reference_fits(verify, factor, reason):
    def reference(x, weight):
        if len(x) > 1:
            raise MemoryError
        return scaled(x, weight)

    check = verify(large(spoiling_early_rows(factor), last_row, reference=reference, gradients=()))
    assert reason in check["reason"] if reason else "the rest only for NaN" in check["checked_part"]


def reading_gradient(read):
    class Tanh(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.tanh()

        @staticmethod
        def backward(ctx, gradient):
            return read(gradient) * (1 - ctx.saved_tensors[0].tanh() ** 2)

    return lambda x: Tanh.apply(x)


@pytest.mark.parametrize(
    ("read", "reason"),
    [
        (lambda g: g, None),
        (lambda g: g.as_strided(g.shape, (64, 1)), "transposed slice"),
        (lambda g: g.as_strided(g.shape, (64, 1)) if g.stride(1) == 1 else g, "transposed slice"),
        (lambda g: g.as_strided(g.shape, (g.stride(0), 1)), "last stride is 2"),
        (lambda g: g * (1 + 1e-7 * torch.randn_like(g)), "x.grad has other bits on a rerun"),
        (lambda g: g if g.is_contiguous() else g * (1 + 2**-23), None),
    ],
)
def test_a_backward_pass_must_follow_its_incoming_gradients_strides(verify, read, reason):
    check = verify(toy.plugin({"ours": reading_gradient(read)}, gradients=("x",)), "--dtype fp32")
    assert reason in check["reason"] if reason else check["status"] == "ok"


def older_switch():
    torch.set_float32_matmul_precision("medium")


def newer_switch():
    torch.backends.cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "tf32"


@pytest.mark.parametrize("lower_precision", [older_switch, newer_switch])
def test_a_lowered_precision_buys_no_allowance_and_is_left_as_it_was(verify, lower_precision):
    def settings():
        return torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision

    def in_tf32(x):
        x = (x.view(torch.int32) & -0x2000).view(torch.float32)
        return x @ x.T

    def reference(x):  # on any device, as on one with TF32
        return in_tf32(x) if x.dtype == torch.float32 and "tf32" in settings() else x @ x.T

    with full_precision():  # which undoes this test's change
        lower_precision()
        before = settings()
        check = verify(toy.plugin({"ours": in_tf32}, reference=reference), "--dtype fp32")
        assert (check["status"], settings()) == ("wrong", before)


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Holder:
    x: torch.Tensor


NESTS = {
    "held[1]": (lambda x: [3, x], lambda held: held[1]),
    "held['a'][0]": (lambda x: {"a": Pair(x, None)}, lambda held: held["a"].first),
    "held.x": (Holder, lambda held: held.x),
}


@pytest.mark.parametrize("name", NESTS)
def test_tensors_inside_an_input_are_guarded_refreshed_and_upcast(bench, name):
    wrap, unwrap = NESTS[name]
    kept, dtypes = {}, set()

    def reference(held):
        dtypes.add(unwrap(held).dtype)
        return unwrap(held).tanh()

    providers = {
        "ours": lambda held: unwrap(held).tanh(),
        "mutating": lambda held: unwrap(held).tanh_().clone(),
        "cached": lambda held: kept.setdefault(unwrap(held).data_ptr(), unwrap(held).tanh()).clone(),
    }

    def inputs(case, device):
        return {"held": wrap(toy.inputs(case, device)["x"])}

    _, found = bench(toy.plugin(providers, inputs=inputs, reference=reference))
    assert (found["ours"]["status"], dtypes) == ("ok", {torch.float32, torch.float64})
    assert found["mutating"]["reason"] == f"changed its input {name}"
    assert found["cached"]["status"] == "wrong"


def with_nan(x):
    return x.tanh().index_fill(0, x.new_zeros(1).long(), math.nan)


def leaving_first_row(x):
    out = torch.empty_like(x)
    out[1:] = x[1:].tanh()
    return out


@pytest.mark.parametrize(
    ("provider", "changes", "status", "reason"),
    [
        (
            lambda x: (x, x * 0),
            {"reference": lambda x: {"out": x, "Top": x}, "outputs": ("out", "top")},
            2,
            "'Top'",
        ),
        (lambda x: x + 0, {"reference": lambda x: {"result": x}}, 2, "'result'"),
        (lambda x: (x + 0, x * 0), {"reference": lambda x: (x, x)}, 2, "position 1"),
        (lambda x: x + 0, {"reference": lambda x: None}, 2, "none of outputs"),
        (lambda x: (x.tanh(), x * 0), {"outputs": ("out", "top")}, "wrong", "nothing checks its top"),
        (lambda x: torch.empty_like(x), {"reference": lambda x: x * math.nan}, 2, "all NaN"),
        (leaving_first_row, {"reference": with_nan}, "wrong", "other bits"),
        (
            print,
            {"inputs": lambda case, device: {"x": [torch.ones(1)]}, "gradients": ("x",)},
            2,
            "one tensor",
        ),
    ],
)
def test_a_check_that_would_check_nothing_says_so(verify, provider, changes, status, reason):
    check = verify(toy.plugin({"ours": provider}, **changes))
    assert (check["status"], reason in check["reason"]) == (status, True)


def a_sum(x, order):
    """A result of a single entry, rounded at each step."""
    return sum(x[0, order].unbind())[None]


def failures(provider, seeds):
    plugin = toy.plugin({"ours": provider}, reference=lambda x: a_sum(x, [0, 1, 2, 3, 4, 5]))
    count = 0
    for seed in range(seeds):
        try:
            Trial(plugin, toy.Case(1, 6, "bf16"), DEVICE, seed, False).check(*load_providers(plugin))
        except Wrong:
            count += 1
    return count


def test_a_right_result_of_one_entry_passes_whatever_the_seed():
    assert failures(lambda x: a_sum(x, [5, 3, 1, 0, 2, 4]), 1000) == 0


def test_a_wrong_result_of_one_entry_still_fails():
    assert failures(lambda x: a_sum(x, [0, 1, 2, 3, 4]), 30) >= 29
    assert failures(lambda x: (x.double().sum(1) * 1.05).to(x.dtype), 30) == 30


def on_another_stream(waits, is_waited_for, work):
    stream = torch.cuda.Stream()

    def provider(x):
        current, other = torch.cuda.current_stream(), stream
        if waits:
            other.wait_stream(current)
        with torch.cuda.stream(other):
            out = work(x)
        if is_waited_for:
            current.wait_stream(other)
        return out

    return provider


@pytest.mark.gpu
def test_work_on_another_stream_is_timed_or_wrong(bench):
    def work(x):
        torch.cuda._sleep(50_000)
        return x.tanh()

    providers = {
        "ours": work,
        "joined": on_another_stream(True, True, work),
        "loose": on_another_stream(False, False, work),
        "unjoined": on_another_stream(True, False, work),
        "early": on_another_stream(False, True, work),
        "early, on a copy": Provider(on_another_stream(False, True, work), lambda x: {"x": x.clone()}),
    }
    _, found = bench(toy.plugin(providers))
    assert found["joined"]["median_us"] >= 0.95 * found["ours"]["median_us"] > 20
    assert all("does not wait for" in found[name]["reason"] for name in ("loose", "unjoined"))
    assert "still being written" in found["early"]["reason"]
    on_a_copy = found["early, on a copy"]
    assert on_a_copy["status"] == "wrong" or on_a_copy["median_us"] > 20


def test_garbage_from_a_first_call_does_not_keep_a_large_runs_tensors(verify, monkeypatch):
    earlier, alive = [], []

    def provider(x):
        alive.extend(result() is not None for result in earlier)
        frames = [sys._getframe()]  # a cycle, as an import leaves
        earlier.append(weakref.ref(out := x.tanh()))
        return out if frames else None

    monkeypatch.setattr(runs, "_LARGE_BYTES", 1)
    assert verify(toy.plugin({"ours": provider}))["status"] == "ok"
    assert set(alive) == {False}
