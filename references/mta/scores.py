"""Multi-token attention on scores (arXiv 2504.00927): causal softmax, convolution, causal mask."""

import torch
from torch import Tensor
from torch.nn import functional as F


def multi_token_attention(
    scores: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | tuple[int, int] = 1,
    padding: int | tuple[int, int] = 0,
    dilation: int | tuple[int, int] = 1,
    groups: int = 1,
    sparse: bool = False,
    *,
    causal_conv: bool = True,
) -> Tensor:
    """scores [B, C_in, L, L] and weight [C_out, C_in / groups, Kh, Kw] give [B, C_out, L', L'].

    With fewer rows than columns, `scores` holds the last rows of the matrix.
    """
    if not isinstance(causal_conv, bool):
        raise TypeError(f"causal_conv is {causal_conv!r}, but must be True or False")
    pad_rows, pad_cols = (padding, padding) if isinstance(padding, int) else padding
    row_dilation = dilation if isinstance(dilation, int) else dilation[0]
    above = row_dilation * (weight.shape[2] - 1) if causal_conv else pad_rows
    probs = causal_sparsemax(scores) if sparse else causal_softmax(scores)
    probs = F.pad(probs, (pad_cols, pad_cols, above, 2 * pad_rows - above))
    mixed = F.conv2d(probs, weight, bias, stride, 0, dilation, groups)
    return mixed.masked_fill(future_keys(mixed), 0)


def causal_softmax(scores: Tensor) -> Tensor:
    """Softmax of each row over the keys up to its own. A row with only −inf there gives zeros."""
    scores = scores.masked_fill(future_keys(scores), -torch.inf)
    empty = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)


def causal_sparsemax(scores: Tensor) -> Tensor:
    """max(s − τ, 0), with τ such that a row's visible keys sum to 1 (arXiv 1602.02068).

    Like PyTorch's softmax, it works in at least fp32. A row with only −inf gives zeros.
    """
    margins = sparsemax_margins(scores)
    return margins.relu().to(scores.dtype)


def sparsemax_margins(scores: Tensor) -> Tensor:
    """s − τ, which is positive on the support."""
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    scores = scores.masked_fill(future_keys(scores), -torch.inf)
    scores = scores - scores.detach().amax(-1, keepdim=True).nan_to_num(torch.nan, torch.nan, 0)
    ordered = scores.detach().sort(-1, descending=True).values
    ranks = torch.arange(1, scores.shape[-1] + 1, device=scores.device)
    # Each prefix's own threshold is a lower bound, and the support's is the greatest.
    support = scores > ((ordered.cumsum(-1) - 1) / ranks).amax(-1, keepdim=True)
    total, size = scores.where(support, 0).sum(-1, keepdim=True), support.sum(-1, keepdim=True)
    return scores - (total - 1) / size.clamp(min=1)


def future_keys(matrix: Tensor) -> Tensor:
    """True above the diagonal that ends in the last row and column."""
    rows, cols = matrix.shape[-2:]
    key = torch.arange(cols, device=matrix.device)
    return key > torch.arange(cols - rows, cols, device=matrix.device)[:, None]
