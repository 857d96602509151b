import itertools
import math

import torch

from kcli.references import append_kv, paged_decode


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


def test_every_option_equals_its_definition_key_by_key():
    tokens, length, page_size = 3, 9, 4
    q = torch.randn(1, tokens, 2, 8, dtype=torch.float64)
    k, v = torch.randn(2, 1, length, 1, 8).double()
    k_cache, v_cache = torch.zeros(2, 3, 1, page_size, 8).double()
    paged = k_cache, v_cache, torch.tensor([length]), torch.tensor([[2, 0, 1]])
    append_kv(k, v, *paged, k_scale=0.25, v_scale=3.0)
    torch.testing.assert_close(k_cache[0, 0, 1], k[0, 5, 0] * 4)

    slopes, sinks = torch.randn(2, 2).double()
    options = {"window_left": 4, "softcap": 2.0, "alibi_slopes": slopes, "sinks": sinks}
    out, lse = paged_decode(q, *paged, scale=0.7, k_scale=0.25, v_scale=3.0, **options, return_lse=True)
    for token, head in itertools.product(range(tokens), range(2)):
        p = length - tokens + token
        weights = {
            j: torch.exp(2 * torch.tanh(0.7 * q[0, token, head] @ k[0, j, 0] / 2) - slopes[head] * (p - j))
            for j in range(p - 4, p + 1)
        }
        total = sum(weights.values()) + sinks[head].exp()
        torch.testing.assert_close(
            out[0, token, head], sum(w * v[0, j, 0] for j, w in weights.items()) / total
        )
        torch.testing.assert_close(lse[head, token], total.log())
