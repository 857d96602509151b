import itertools

import pytest
import torch

from kcli.references import multi_token_attention


@pytest.mark.parametrize("causal_conv", [False, True])
def test_equals_the_definition_as_loops(causal_conv):
    scores, weight, bias = (torch.randn(shape).double() for shape in ((1, 2, 6, 6), (3, 2, 3, 5), (3,)))
    probs = torch.zeros_like(scores)
    for i in range(6):
        probs[..., i, : i + 1] = scores[..., i, : i + 1].softmax(-1)
    expected = torch.zeros(1, 3, 6, 6).double()
    for i in range(6):
        for j in range(i + 1):
            expected[0, :, i, j] = bias
            for a, b in itertools.product(range(3), range(5)):
                row, col = i + a - (2 if causal_conv else 1), j + b - 2
                if 0 <= row < 6 and 0 <= col < 6:
                    expected[0, :, i, j] += weight[:, :, a, b] @ probs[0, :, row, col]
    result = multi_token_attention(scores, weight, bias, padding=(1, 2), causal_conv=causal_conv)
    torch.testing.assert_close(result, expected)


def test_a_row_of_minus_infinity_gives_zeros_and_zero_gradients():
    scores = torch.zeros(1, 1, 3, 3).index_fill(2, torch.tensor(1), -torch.inf).requires_grad_()
    out = multi_token_attention(scores, torch.ones(1, 1, 1, 1))
    torch.testing.assert_close(out[0, 0], torch.tensor([[1, 0, 0], [0, 0, 0], [1 / 3] * 3]))
    (gradient,) = torch.autograd.grad(out, scores, torch.randn_like(out))
    assert gradient.isfinite().all()
    assert not gradient[0, 0, 1].any()
