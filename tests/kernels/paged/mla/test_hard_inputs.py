import pytest
import torch

from kcli.kernels import mla_decode
from tests.kernels.paged.mla.support import WIDTHS, check, key_at, make
from tests.support import DEVICE

pytestmark = pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")


def test_a_query_that_sees_no_key_gets_zeros():
    inputs = make([0, 1, 70], tokens=3)
    out, lse = mla_decode(
        **inputs, return_lse=True, out=torch.full_like(inputs["q"][..., : WIDTHS[0]], torch.nan)
    )
    assert not out.flatten(0, 1)[:5].any()
    assert lse[:, :5].isneginf().all()
    assert torch.equal(out[1, 2], key_at(inputs, 1, 0)[: WIDTHS[0]].expand(5, -1))


@pytest.mark.parametrize("page_size", [16, 64])
def test_pages_outside_the_cache_are_not_seen(page_size):
    inputs = make([300, 200, 60], page_size=page_size, tokens=3)
    table = inputs["block_tables"] = inputs["block_tables"].long()
    table[0, 1], table[0, 2], table[1, 0], table[2] = -1, len(inputs["kv_cache"]), 1 << 32, -7
    check(inputs)


def test_lengths_outside_the_table():
    inputs = make([64, 64, 64], tokens=3)
    check(inputs | {"seq_lens": inputs["seq_lens"].new_tensor([-5, 65, 1 << 29])})


def test_an_empty_cache():
    inputs = make([20, 3])
    check(inputs | {"kv_cache": inputs["kv_cache"][:0]})


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("length", [20, 65, 321])
def test_a_later_tokens_value_that_is_not_finite_reaches_no_earlier_one(length, value):
    inputs = make([length, 40], tokens=3)
    expected = mla_decode(**inputs)
    key_at(inputs, 0, length - 2)[3] = value
    out = mla_decode(**inputs)
    assert torch.equal(out[1], expected[1])
    assert torch.equal(out[0, 0], expected[0, 0])
    assert not out[0, 1:, :, 3].isfinite().any()


@pytest.mark.parametrize("scale", [0.0, -0.1, 30.0])
def test_any_scale(scale):
    check(make([150, 7], tokens=3) | {"scale": scale})


@pytest.mark.gpu
def test_a_cache_of_over_2_to_the_31_elements():
    inputs = make([300, 17], tokens=3)
    small = inputs["kv_cache"]
    large = torch.empty(
        (1 << 31) // small[0].numel() + 2 * len(small), *small.shape[1:], dtype=small.dtype, device=DEVICE
    )
    large[-len(small) :] = small
    moved = {"kv_cache": large, "block_tables": inputs["block_tables"] + len(large) - len(small)}
    assert torch.equal(mla_decode(**inputs | moved), mla_decode(**inputs))
