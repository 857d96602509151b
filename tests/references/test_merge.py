import math

import pytest
import torch

from kcli import references
from kcli.references.merge import merge_pair


def attention(scores, values):
    """Scores [H, T, N] and values [H, N, D] as a state."""
    return (scores.softmax(-1) @ values).transpose(0, 1), scores.logsumexp(-1)


@pytest.fixture
def whole_and_parts():
    scores, values = (
        3 * torch.randn(2, 5, 30, dtype=torch.float64),
        torch.randn(2, 30, 4, dtype=torch.float64),
    )
    parts = map(attention, scores.split([23, 7], -1), values.split([23, 7], 1))
    return attention(scores, values), *parts


def test_a_pair_merges_into_attention_over_all_keys(whole_and_parts):
    whole, prefix, suffix = whole_and_parts
    out, lse = map(torch.empty_like, whole)
    references.merge_attn_states(out, *prefix, *suffix, lse)
    torch.testing.assert_close((out, lse), whole)


@pytest.mark.parametrize("unit", [1, math.log(2)])
def test_states_merge_into_attention_over_all_keys_whatever_empty_ones_hold(whole_and_parts, unit):
    (out, lse), *parts = whole_and_parts
    parts += [(out * math.nan, lse + mark) for mark in (math.inf, -math.inf)]
    outputs, lses = map(torch.stack, zip(*parts, strict=True))
    torch.testing.assert_close(
        references.merge_states(outputs, lses / unit, base2=unit != 1), (out, lse / unit)
    )


def test_the_cut_off_and_the_scale(whole_and_parts):
    whole, prefix, suffix = whole_and_parts
    out, lse = merge_pair(*prefix, *suffix, 2, torch.tensor([0.002]))
    expected = torch.cat([whole[0][:2], suffix[0][2:]]) / 0.002
    assert expected.abs().max() > 448
    torch.testing.assert_close(out, expected.clamp(-448, 448))
    torch.testing.assert_close(lse, torch.cat([whole[1][:, :2], suffix[1][:, 2:]], dim=1))
