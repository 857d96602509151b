import math

import torch

from kcli.references import paged_decode


def test_equals_attention_over_tokens_looked_up_one_by_one():
    q, k_cache, v_cache = (torch.randn(shape).double() for shape in ((2, 6, 8), (7, 2, 3, 8), (7, 2, 3, 8)))
    tables, lengths = torch.tensor([[4, 0, 6], [2, 5, -1]]), torch.tensor([8, 4])
    out, lse = paged_decode(q, k_cache, v_cache, lengths, tables, return_lse=True)
    for sequence in range(2):
        for head in range(6):
            slots = [(tables[sequence, j // 3], head // 3, j % 3) for j in range(lengths[sequence])]
            weights = [math.exp(q[sequence, head] @ k_cache[slot] / math.sqrt(8)) for slot in slots]
            mean = sum(weight * v_cache[slot] for weight, slot in zip(weights, slots, strict=True)) / sum(
                weights
            )
            torch.testing.assert_close(out[sequence, head], mean)
            assert math.isclose(lse[head, sequence], math.log(sum(weights)))


def test_a_sequence_that_sees_nothing_gives_zeros_and_minus_infinity():
    cache = torch.full((1, 1, 4, 8), torch.nan)
    lengths, tables = torch.tensor([0, 3]), torch.tensor([[0], [9]])
    out, lse = paged_decode(torch.ones(2, 1, 8), cache, cache, lengths, tables, return_lse=True)
    assert not out.any()
    assert lse.isneginf().all()
