"""`MTAAttention`: the function with its parameters, and the gated norm that follows it."""

from typing import Any

import torch
from torch import Tensor, nn

from kcli.kernels.mta.layer.cache import MTACache
from kcli.kernels.mta.layer.function import check_conv_size, check_sizes, mta_attention
from kcli.kernels.mta.layer.operands import Weights
from kcli.kernels.mta.parameters import parameter_type
from kcli.kernels.runtime.arguments import FLOAT_DTYPES, Size, as_pair, check_number, check_tensor


class MTAAttention(nn.Module):
    """Maps q, k and v to q's shape; see `mta_attention`. The four weights start as identities.

    With `gated_norm`, each head's result then gets an RMS norm, and is multiplied by sigmoid(gate(·)).
    `conv_size` serves each convolution that is given no size of its own.
    """

    def __init__(
        self,
        heads: int,
        head_dim: int,
        *,
        conv_size: Size = (6, 11),
        pre_conv_size: Size | None = None,
        post_conv_size: Size | None = None,
        pre_conv: bool = True,
        pre_mix: bool = True,
        post_conv: bool = True,
        post_mix: bool = True,
        gated_norm: bool = True,
        scale: float | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(heads, head_dim)
        self.heads, self.head_dim = heads, head_dim
        self.scale = None if scale is None else check_number("scale", scale)
        self.conv_size = _conv_size("conv_size", conv_size)
        pre_size = self.conv_size if pre_conv_size is None else _conv_size("pre_conv_size", pre_conv_size)
        post_size = self.conv_size if post_conv_size is None else _conv_size("post_conv_size", post_conv_size)

        def parameter(*shape: int) -> nn.Parameter:
            return parameter_type(_init_identity)(torch.empty(shape, device=device, dtype=dtype))

        self.pre_conv = parameter(heads, 1, *pre_size) if pre_conv else None
        self.pre_mix = parameter(heads, heads) if pre_mix else None
        self.post_conv = parameter(heads, 1, *post_size) if post_conv else None
        self.post_mix = parameter(heads, heads) if post_mix else None
        self.norm = nn.RMSNorm(head_dim, eps=1e-5, device=device, dtype=dtype) if gated_norm else None
        self.gate = nn.Linear(head_dim, 1, device=device, dtype=dtype) if gated_norm else None
        self.reset_parameters()

    @property
    def context(self) -> int:
        """How many earlier queries a row depends on. An `MTACache` keeps them."""
        return Weights(self.pre_conv, self.pre_mix, self.post_conv, self.post_mix).context

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for weight in self.parameters(recurse=False):
            _init_identity(weight)
        for layer in (self.norm, self.gate):
            if layer is not None:
                layer.reset_parameters()

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, doc_ids: Tensor | None = None, *, cache: MTACache | None = None
    ) -> Tensor:
        check_tensor("q", q, ("batch", self.heads, "queries", self.head_dim), FLOAT_DTYPES)
        out = mta_attention(
            q,
            k,
            v,
            pre_conv=self.pre_conv,
            pre_mix=self.pre_mix,
            post_conv=self.post_conv,
            post_mix=self.post_mix,
            scale=self.scale,
            doc_ids=doc_ids,
            cache=cache,
        )
        if self.norm is None or self.gate is None:
            return out
        normed: Tensor = self.norm(out.to(self.norm.weight.dtype)).to(out.dtype)
        gated = normed * torch.sigmoid(self.gate(normed))
        if doc_ids is None:
            return gated
        # Those rows are 0 already. This keeps a NaN in their gradient from the norm's and the gate's weights.
        return gated.masked_fill(doc_ids[:, None, k.shape[2] - q.shape[2] :, None] < 0, 0)

    def extra_repr(self) -> str:
        weights = (f"{name}={list(weight.shape)}" for name, weight in self.named_parameters(recurse=False))
        return ", ".join((f"{self.heads}, {self.head_dim}", *weights, f"scale={self.scale}"))


def _init_identity(weight: Any) -> None:
    """The mix [H, H] or the convolution [H, 1, cq, ck] that gives ordinary attention."""
    if weight.ndim == 2:
        identity = torch.eye(len(weight), device="cpu")
    else:
        identity = torch.zeros(weight.shape, device="cpu")
        identity[:, 0, -1, weight.shape[3] // 2] = 1
    if hasattr(weight, "device_mesh"):  # sharded, as by FSDP2
        from torch.distributed.tensor import distribute_tensor

        identity = distribute_tensor(identity, weight.device_mesh, weight.placements, src_data_rank=None)
    weight.copy_(identity)


def _conv_size(name: str, size: Size) -> tuple[int, int]:
    pair = as_pair(name, size, least=1)
    check_conv_size(name, *pair)
    return pair
