import pytest
import torch

from kcli.api import Wrong
from kcli.correctness.closeness import PEER, STRICT
from tests.support import compare

FLOATS = [torch.float16, torch.bfloat16, torch.float32]


def judge(result, truth, dtype=None, bound=STRICT):
    return compare("out", result, truth, truth.to(dtype or result.dtype), bound)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("magnitude", [1e-3, 1, 1e3])
@pytest.mark.parametrize("bound", [STRICT, PEER])
def test_rounding_passes_and_three_percent_does_not(dtype, magnitude, bound):
    truth = torch.randn(1000, dtype=torch.float64) * magnitude
    assert 0.5 < judge(truth.to(dtype), truth, bound=bound) < 1
    for wrong in (truth * 1.03, truth * 0):
        with pytest.raises(Wrong):
            judge(wrong.to(dtype), truth, bound=bound)


def test_the_allowance_is_twice_the_yardsticks_error_plus_the_floor():
    truth = torch.tensor([1.0, -1.0]).double()
    yardstick, allowed = (truth + 2**-10).float(), 2 * 2**-10 + 2**-17
    assert compare("out", (truth + allowed).float(), truth, yardstick, STRICT) == 0
    with pytest.raises(Wrong, match="maximum error"):
        compare("out", (truth + allowed + 2**-20).float(), truth, yardstick, STRICT)


def test_one_large_value_does_not_hide_errors_in_the_small():
    truth = torch.cat([torch.tensor([1000.0]), torch.randn(100_000)]).double()
    with pytest.raises(Wrong, match="mean error"):
        judge((truth + 0.1).half(), truth)


def test_a_poor_yardstick_does_not_hide_a_scale_error():
    truth = torch.randn(1000).double()
    with pytest.raises(Wrong, match="scale error"):
        compare("out", (truth * 1.02).half(), truth, (truth + 1).half(), STRICT)


def test_a_yardstick_that_overflows_allows_nothing():
    truth = torch.tensor([1.0, 1.0]).double()
    with pytest.raises(Wrong):
        compare("out", torch.tensor([1.5, 0.5]), truth, torch.tensor([torch.inf, 1.0]), STRICT)


def test_the_worst_element_is_named():
    truth = torch.ones(3, 4).double()
    result = truth.float().index_put((torch.tensor(2), torch.tensor(1)), torch.tensor(1.5))
    with pytest.raises(Wrong, match=r"at \[2, 1\]: got 1.5, truth 1"):
        judge(result, truth)


@pytest.mark.parametrize("found", [0.0, torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("expected", [0.0, torch.nan, torch.inf, -torch.inf])
def test_non_finite_values_must_match_in_kind(found, expected):
    result, truth = torch.tensor([1, found]), torch.tensor([1, expected]).double()
    if str(found) == str(expected):
        assert judge(result, truth) == 1
    else:
        with pytest.raises(Wrong, match="non-finite"):
            judge(result, truth)


def test_a_zero_truth_needs_zeros():
    assert judge(torch.zeros(4), torch.zeros(4).double()) == 1
    with pytest.raises(Wrong):
        judge(torch.full((4,), 1e-9), torch.zeros(4).double())


@pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_fp8_is_judged_within_its_own_rounding(fp8):
    truth = torch.randn(5000).double()
    assert judge(truth.to(fp8), truth, torch.float16) > 0.9
    with pytest.raises(Wrong):
        judge((truth * 1.03).to(fp8), truth, torch.float16)


def test_integers_must_be_equal():
    assert judge(torch.arange(5), torch.arange(5)) == 1
    with pytest.raises(Wrong, match="in 1 element"):
        judge(torch.arange(5).clamp_max(3), torch.arange(5))
