import itertools

import pytest
import torch
from torch.nn import functional as F

from kcli.references import gated_norm, mta_attention


def by_definition(q, k, v, pre_conv, pre_mix, post_conv, post_mix):
    """One sequence, one entry at a time."""
    heads, length, head_dim = q.shape
    causal = [(h, i, j) for h in range(heads) for i in range(length) for j in range(i + 1)]

    def convolved(matrix, weight):
        rows, cols = weight.shape[2:]
        return {
            (h, i, j): sum(
                weight[h, 0, rows - 1 - back, tap] * matrix.get((h, i - back, j + tap - cols // 2), 0)
                for back, tap in itertools.product(range(rows), range(cols))
            )
            for h, i, j in causal
        }

    def mixed(matrix, weight):
        return {(g, i, j): sum(weight[g, h] * matrix[h, i, j] for h in range(heads)) for g, i, j in causal}

    group = heads // len(k)
    scores = {(h, i, j): q[h, i] @ k[h // group, j] / head_dim**0.5 for h, i, j in causal}
    logits = mixed(convolved(scores, pre_conv), pre_mix)
    probs = {
        (h, i, j): 1 / sum((logits[h, i, n] - logits[h, i, j]).exp() for n in range(i + 1))
        for h, i, j in causal
    }
    out = torch.zeros_like(q)
    for (h, i, j), weight in mixed(convolved(probs, post_conv), post_mix).items():
        out[h, i] += weight * v[h // group, j]
    return out


def draw():
    shapes = {"q": (1, 4, 7, 3), "k": (1, 2, 7, 3), "v": (1, 2, 7, 3), "pre_conv": (4, 1, 3, 5)}
    shapes |= {"pre_mix": (4, 4), "post_conv": (4, 1, 2, 3), "post_mix": (4, 4)}
    return {name: torch.randn(shape, dtype=torch.float64) for name, shape in shapes.items()}


def test_it_is_the_definition():
    tensors = draw()
    wanted = by_definition(**tensors | {name: tensors[name][0] for name in "qkv"})
    torch.testing.assert_close(mta_attention(**tensors)[0], wanted)


def test_without_weights_it_is_ordinary_attention():
    q, k, v, *_ = draw().values()
    wanted = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3, enable_gqa=True)
    torch.testing.assert_close(mta_attention(q, k, v, scale=0.3), wanted)


def test_a_short_q_gives_the_last_rows_once_past_its_context():
    tensors = draw()
    short, whole = mta_attention(**tensors | {"q": tensors["q"][:, :, -5:]}), mta_attention(**tensors)
    torch.testing.assert_close(short[:, :, 3:], whole[:, :, -2:])
    assert not torch.allclose(short[:, :, 2], whole[:, :, -3])


def test_the_gated_norm_by_hand():
    # The RMS is 5, and the gate's logit is −0.2 · 1 + 2.8 · 0.5 − 1.2 = 0.
    out = gated_norm(*map(torch.tensor, ([-1.0, 7.0], [1.0, 2.0], [[1.0, 0.5]], [-1.2])))
    assert out.tolist() == pytest.approx([-0.1, 1.4], abs=1e-5)
