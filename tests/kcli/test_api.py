"""What kernels beyond the simplest need: buffers, several outputs, invariants, parts and stages."""

import shlex
from dataclasses import dataclass

import pytest
import torch

from kcli.api import Part, Provider, Stage, Wrong
from tests.kcli import toy


def with_buffer(case, device):
    x = toy.inputs(case, device)["x"]
    # Already right, and inside a wider tensor.
    return {"x": x, "out": torch.nn.functional.pad(x.tanh(), (0, 1))[:, :-1]}


def spills(x, out):
    out.copy_(x.tanh())
    out.as_strided((1,), (1,), out.shape[1]).fill_(1)


@pytest.mark.parametrize(
    ("provider", "reason"),
    [
        (lambda x, out: out.copy_(x.tanh()) is None, None),
        (lambda x, out: x.tanh(), "non-finite"),
        (spills, "wrote around out"),
    ],
)
def test_outputs_written_in_place(verify, provider, reason):
    check = verify(toy.plugin({"ours": provider}, inputs=with_buffer))
    assert reason in check["reason"] if reason else check["status"] == "ok"


@pytest.mark.parametrize(("factor", "status"), [(0.5, "ok"), (1, "wrong")])
def test_a_result_in_another_form_is_converted_for_the_checks_alone(bench, factor, status):
    conversions = []

    def finish(doubled, inputs):
        conversions.append(inputs["x"].shape)
        return doubled * factor

    _, rows = bench(toy.plugin({"ours": Provider(lambda x: 2 * x.tanh(), finish=finish)}))
    assert rows["ours"]["status"] == status
    assert 0 < len(conversions) < 10  # timing makes hundreds of calls


def test_an_output_may_be_one_of_the_inputs(verify, kcli):
    def aliased(case, device):
        x = toy.inputs(case, device)["x"]
        return {"x": x, "out": x}

    assert (
        verify(toy.plugin({"ours": lambda x, out: torch.tanh(x, out=out)}, inputs=aliased))["status"] == "ok"
    )
    assert kcli("verify toy --audit").code == 0


@pytest.mark.parametrize(("error", "status"), [(1, "ok"), (1.03, "wrong")])
def test_every_one_of_several_outputs_is_checked(verify, error, status):
    plugin = toy.plugin(
        {"ours": lambda x: {"top": x.amax(1) * error, "out": x.tanh()}},
        reference=lambda x: (x.tanh(), x.amax(1)),
        outputs=("out", "top"),
    )
    assert verify(plugin)["status"] == status


@dataclass
class Layout:
    order: torch.Tensor


def sorts_rows(inputs, outputs):
    order = outputs["order"]
    if not (order.sort().values == torch.arange(order.shape[1], device=order.device)).all():
        raise Wrong("order is not a permutation")
    rising = (inputs["x"].gather(1, order).diff() >= 0).double().mean()
    if rising < 1:
        raise Wrong("order does not sort")
    return {"rising": rising}


@pytest.mark.parametrize(
    "reference", [None, lambda x: (-x).argsort()], ids=["no reference", "a differing one"]
)
def test_integer_outputs_are_judged_by_invariants(verify, reference):
    fields = {"outputs": ("order",), "reference": reference, "invariants": sorts_rows}
    check = verify(toy.plugin({"ours": lambda x: Layout(x.argsort())}, **fields))
    assert (check["status"], check["figures"]) == ("ok", {"rising": 1})
    check = verify(toy.plugin({"ours": lambda x: Layout(x.argsort() // 2)}, **fields))
    assert check["reason"] == "order is not a permutation"


def last_row(case, inputs):
    return Part("the last row", {"x": inputs["x"][-1:]}, {"out": slice(-1, None), "x": slice(-1, None)})


def test_a_partial_check_is_recorded_and_sees_gradients_that_leak(verify, bench):
    fields = {"part": last_row, "gradients": ("x",)}
    assert bench(toy.plugin(**fields), "--mode full")[1]["ours"]["checked_part"] == "the last row"
    leaking = {"ours": lambda x: x.tanh() + (x[0] - x[0].detach())}
    assert "x.grad is not zero where no gradient came in" in verify(toy.plugin(leaking, **fields))["reason"]
    assert verify(toy.plugin({"ours": lambda x: x.tanh().flip(0)}, **fields))["status"] == "wrong"


@pytest.mark.parametrize(
    ("provider", "reason"),
    [
        (lambda x: x.tanh().detach(), "out has no backward pass"),
        (lambda x: x.tanh().detach() + (x - x.detach()), "x.grad has maximum error"),
    ],
)
def test_gradients_are_checked(verify, kcli, provider, reason):
    assert reason in verify(toy.plugin({"ours": provider}, gradients=("x",)))["reason"]
    assert kcli("verify toy --mode forward").code == 0


def test_stages_are_checked_and_timed_apart(install, kcli):
    negate = Stage(
        inputs=toy.inputs, reference=lambda x: -x, providers={"ours": lambda x: -x, "lazy": lambda x: +x}
    )
    install(toy=toy.plugin(stages={"negate": negate}))
    rows = [(row["stage"], row["provider"], row["status"]) for row in kcli("bench toy --format json").records]
    assert rows == [(None, "ours", "ok"), ("negate", "ours", "ok"), ("negate", "lazy", "wrong")]
    assert {check["stage"] for check in kcli("verify toy --format json").records} == {None, "negate"}


def test_a_failure_prints_the_command_that_repeats_it(install, kcli):
    wrong_when_tall = {"ours": lambda x: x.tanh() * (len(x) < 5)}
    install(toy=toy.plugin(wrong_when_tall, verify_cases=[toy.Case(2), toy.Case(9, 3, "fp16")]))
    first = kcli("verify toy --seed 7")
    (command,) = (line for line in first.out.splitlines() if line.startswith("kcli "))
    again = kcli("", *shlex.split(command)[1:], "--format", "json")
    assert (first.code, again.code) == (1, 1)
    assert [check["reason"] for check in again.records] == [
        kcli("verify toy --seed 7 --format json").records[1]["reason"]
    ]


def test_the_audit_catches_generic_and_own_mutants_in_every_dtype(install, kcli):
    install(toy=toy.plugin(gradients=("x",), mutants={"sine": lambda x: x.sin()}))
    result = kcli("verify toy --audit --format json")
    assert result.code == 0
    assert [finding["status"] for finding in result.records] == ["caught"] * (3 * (4 + 4 + 2) + 2)
    assert {"TF32's error in x.grad", "incoming gradient's strides ignored"} < {
        f["mutant"] for f in result.records
    }


@pytest.mark.parametrize(
    ("changes", "missed"),
    [
        ({"mutants": {"clipped": lambda x: x.clamp(-50, 50).tanh()}}, {"clipped"}),
        ({"mutants": {"raising": lambda x: x.no_such_method()}}, {"raising"}),
        (
            {"inputs": lambda case, device: {"x": torch.zeros(4, 4, device=device)}},
            {"zeros in out", "stale values in out", "3% scale error in out"},
        ),
    ],
)
def test_the_audit_fails_where_the_cases_cannot_tell(install, kcli, changes, missed):
    install(toy=toy.plugin(**changes))
    result = kcli("verify toy --audit --format json")
    assert result.code == 1
    assert {finding["mutant"] for finding in result.records if finding["status"] == "missed"} == missed


def test_the_audit_fails_a_check_that_nothing_passes(install, kcli):
    def never(inputs, outputs):
        raise Wrong("never")

    install(toy=toy.plugin(invariants=never))
    result = kcli("verify toy --audit --format json")
    assert (result.code, {finding["status"] for finding in result.records}) == (1, {"refused"})


def test_the_audit_works_from_invariants_alone(install, kcli):
    fields = {"outputs": ("order",), "reference": None, "invariants": sorts_rows}
    install(toy=toy.plugin({"ours": lambda x: x.argsort()}, **fields))
    assert [finding["status"] for finding in kcli("verify toy --audit --format json").records] == [
        "caught"
    ] * 9
