"""`MTAAttention`: the function with its parameters, and the gated norm that follows it."""

import torch
from torch import Tensor, nn

from kcli.kernels.mta.layer.function import check_conv_size, check_sizes, mta_attention
from kcli.kernels.mta.layer.passes import Weights
from kcli.kernels.runtime.arguments import FLOAT_DTYPES, Size, as_pair, check_tensor


class MTAAttention(nn.Module):
    """Maps q, k and v to q's shape; see `mta_attention`. The four weights start as identities.

    With `gated_norm`, each head's result then gets an RMS norm, and is multiplied by sigmoid(gate(·)).
    """

    def __init__(
        self,
        heads: int,
        head_dim: int,
        *,
        conv_size: Size = (6, 11),
        pre_conv: bool = True,
        pre_mix: bool = True,
        post_conv: bool = True,
        post_mix: bool = True,
        gated_norm: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(heads, head_dim)
        self.heads, self.head_dim = heads, head_dim
        self.conv_size = as_pair("conv_size", conv_size, least=1)
        check_conv_size("conv_size", *self.conv_size)

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.pre_conv = parameter(heads, 1, *self.conv_size) if pre_conv else None
        self.pre_mix = parameter(heads, heads) if pre_mix else None
        self.post_conv = parameter(heads, 1, *self.conv_size) if post_conv else None
        self.post_mix = parameter(heads, heads) if post_mix else None
        self.norm = nn.RMSNorm(head_dim, eps=1e-5, device=device, dtype=dtype) if gated_norm else None
        self.gate = nn.Linear(head_dim, 1, device=device, dtype=dtype) if gated_norm else None
        self.reset_parameters()

    @property
    def context(self) -> int:
        """How many earlier queries a row depends on. Pass them to a decoding step, and drop their rows."""
        return Weights(self.pre_conv, self.pre_mix, self.post_conv, self.post_mix).context

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for conv in (self.pre_conv, self.post_conv):
            if conv is not None:
                conv.zero_()[:, 0, -1, self.conv_size[1] // 2] = 1
        for mix in (self.pre_mix, self.post_mix):
            if mix is not None:
                nn.init.eye_(mix)
        for layer in (self.norm, self.gate):
            if layer is not None:
                layer.reset_parameters()

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        check_tensor("q", q, ("batch", self.heads, "queries", self.head_dim), FLOAT_DTYPES)
        out = mta_attention(
            q,
            k,
            v,
            pre_conv=self.pre_conv,
            pre_mix=self.pre_mix,
            post_conv=self.post_conv,
            post_mix=self.post_mix,
        )
        if self.norm is None or self.gate is None:
            return out
        normed: Tensor = self.norm(out.to(self.norm.weight.dtype)).to(out.dtype)
        return normed * torch.sigmoid(self.gate(normed))

    def extra_repr(self) -> str:
        stages = ", ".join(name for name, _ in self.named_parameters(recurse=False))
        return f"{self.heads}, {self.head_dim}, conv_size={self.conv_size}, weights=[{stages}]"
