import itertools

import pytest
import torch

from kcli.references import multi_token_attention
from kcli.references.mta.scores import causal_sparsemax


@pytest.mark.parametrize(("stride", "dilation", "side"), [(1, 1, 6), (2, 1, 3), (1, 2, 6)])
@pytest.mark.parametrize("causal_conv", [False, True])
def test_equals_the_definition_as_loops(causal_conv, stride, dilation, side):
    scores, weight, bias = (torch.randn(shape).double() for shape in ((1, 2, 6, 6), (3, 2, 3, 5), (3,)))
    probs = torch.zeros_like(scores)
    for i in range(6):
        probs[..., i, : i + 1] = scores[..., i, : i + 1].softmax(-1)
    expected = torch.zeros(1, 3, side, side).double()
    for i in range(side):
        for j in range(i + 1):
            expected[0, :, i, j] = bias
            for a, b in itertools.product(range(3), range(5)):
                row, col = (
                    i * stride + (a - (2 if causal_conv else 1)) * dilation,
                    j * stride + (b - 2) * dilation,
                )
                if 0 <= row < 6 and 0 <= col < 6:
                    expected[0, :, i, j] += weight[:, :, a, b] @ probs[0, :, row, col]
    result = multi_token_attention(
        scores, weight, bias, stride, (dilation, 2 * dilation), dilation, causal_conv=causal_conv
    )
    torch.testing.assert_close(result, expected)


def test_a_row_of_minus_infinity_gives_zeros_and_zero_gradients():
    scores = torch.zeros(1, 1, 3, 3).index_fill(2, torch.tensor(1), -torch.inf).requires_grad_()
    out = multi_token_attention(scores, torch.ones(1, 1, 1, 1))
    torch.testing.assert_close(out[0, 0], torch.tensor([[1, 0, 0], [0, 0, 0], [1 / 3] * 3]))
    (gradient,) = torch.autograd.grad(out, scores, torch.randn_like(out))
    assert gradient.isfinite().all()
    assert not gradient[0, 0, 1].any()


def test_sparsemax_is_the_nearest_distribution():
    """Optimality: the support lies one threshold below its scores, and no other score exceeds that."""
    scores = torch.randn(9, 9).double()
    for i, probs in enumerate(causal_sparsemax(scores)):
        gaps, support = (scores[i] - probs)[: i + 1], probs[: i + 1] > 0
        torch.testing.assert_close(gaps[support], gaps.max().expand(int(support.sum())))
        assert probs.sum() == pytest.approx(1)
        assert probs.min() >= 0 and not probs[i + 1 :].any()
    assert torch.autograd.gradcheck(causal_sparsemax, scores.requires_grad_())
