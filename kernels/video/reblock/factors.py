"""The metric's Cholesky factors, for callers who want the features themselves."""

import torch
from torch import Tensor

from kcli.kernels.runtime.arguments import FLOAT_DTYPES, INDEX_DTYPES, check_choice, check_tensor
from kcli.kernels.runtime.device import launch_guard
from kcli.kernels.runtime.gradients import no_backward, refuse_gradient
from kcli.kernels.runtime.operation import outside_graphs
from kcli.kernels.video.checks import check_head_size
from kcli.kernels.video.reblock.metric import M2_SIDES, check_moment, sampled_metric


@outside_graphs
def landmark_direction_factors(
    query: Tensor,
    key: Tensor,
    indices: Tensor,
    moment: str = "raw",
    ridge: float = 1e-3,
    *,
    m2_side: str = "both",
) -> tuple[Tensor, Tensor]:
    """L_Q, which transforms the keys, and L_K, which transforms the queries: fp32 [heads, D, D].

    query and key are [heads, tokens, D], and `indices` names the sampled tokens. A factor that `m2_side`
    leaves out is I. docs/video.md describes the arguments.
    """
    _check(query, key, indices, moment, ridge)
    check_choice("m2_side", m2_side, M2_SIDES)
    with launch_guard("query", query):
        return (
            _factor(query, indices, moment, ridge) if m2_side in ("both", "key") else _identity(query),
            _factor(key, indices, moment, ridge) if m2_side in ("both", "query") else _identity(key),
        )


@outside_graphs
def landmark_single_direction_factor(
    query: Tensor, key: Tensor, indices: Tensor, feature_side: str, moment: str = "raw", ridge: float = 1e-3
) -> Tensor:
    """L_Q for `feature_side` "key", or L_K for "query", with the bits that the two-sided call gives."""
    _check(query, key, indices, moment, ridge)
    check_choice("feature_side", feature_side, ("key", "query"))
    with launch_guard("query", query):
        return _factor(query if feature_side == "key" else key, indices, moment, ridge)


def _check(query: Tensor, key: Tensor, indices: Tensor, moment: str, ridge: float) -> None:
    check_tensor("query", query, ("heads", "tokens", "head_dim"), FLOAT_DTYPES)
    check_head_size("query", query)
    check_tensor("key", key, query.shape, (query.dtype,), query.device)
    check_tensor("indices", indices, ("samples",), INDEX_DTYPES)
    check_moment(moment, ridge)
    if not len(indices):
        raise ValueError("indices is empty, but must name at least one token")
    if indices.is_cpu:
        tokens = query.shape[1]
        if outside := indices[(indices < -tokens) | (indices >= tokens)].tolist():
            raise ValueError(f"indices holds {outside[0]}, but query has {tokens} tokens")


def _identity(rows: Tensor) -> Tensor:
    return torch.eye(rows.shape[2], dtype=torch.float32, device=rows.device).repeat(len(rows), 1, 1)


def _factor(rows: Tensor, indices: Tensor, moment: str, ridge: float) -> Tensor:
    (heads, _, head_dim), sample = rows.shape, indices.to(rows.device).contiguous()
    metric = sampled_metric(rows.transpose(0, 1)[None], heads, sample, moment, ridge, torch.float32)
    factor, failed = torch.linalg.cholesky_ex(metric.hi_lo[0, :, 0, :head_dim, :head_dim])
    scale = metric.scale[0, :, None, None]
    factor = factor.masked_fill(failed[:, None, None] != 0, torch.nan) * scale.sqrt()
    factor = torch.where(scale == 0, _identity(rows), factor).contiguous()
    refuse_gradient(no_backward("a landmark direction factor"), [rows], [factor])
    return factor
