"""`MultiTokenAttention`: the function with its parameters."""

import torch
from torch import Tensor, nn

from kcli.kernels.mta.parameters import parameter_type
from kcli.kernels.mta.scores.function import multi_token_attention
from kcli.kernels.mta.scores.options import check_channels
from kcli.kernels.runtime.arguments import Size, as_pair, check_flag


class MultiTokenAttention(nn.Module):
    """Maps scores [B, in_channels, L, L] to [B, out_channels, L', L']; see `multi_token_attention`.

    `weight` and `bias` have the names and shapes of Liger-Kernel's module, so its state dicts load.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        sparse: bool = False,
        *,
        causal_conv: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_channels(in_channels, out_channels, groups)
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.kernel_size = as_pair("kernel_size", kernel_size, least=1)
        self.stride = as_pair("stride", stride, least=1)
        self.padding = as_pair("padding", padding, least=0)
        self.dilation = as_pair("dilation", dilation, least=1)
        self.groups = groups
        self.sparse = sparse
        self.causal_conv = check_flag("causal_conv", causal_conv)

        def parameter(*shape: int) -> nn.Parameter:
            return parameter_type(_initialise)(torch.empty(shape, device=device, dtype=dtype))

        self.weight = parameter(out_channels, in_channels // groups, *self.kernel_size)
        self.bias = parameter(out_channels) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _initialise(self.weight)
        if self.bias is not None:
            _initialise(self.bias)

    def forward(self, scores: Tensor) -> Tensor:
        return multi_token_attention(
            scores,
            self.weight,
            self.bias,
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            groups=self.groups,
            sparse=self.sparse,
            causal_conv=self.causal_conv,
        )

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"stride={self.stride}, padding={self.padding}, dilation={self.dilation}, groups={self.groups}, "
            f"bias={self.bias is not None}, sparse={self.sparse}, causal_conv={self.causal_conv}"
        )


def _initialise(parameter: Tensor) -> None:
    if parameter.ndim == 1:  # the bias
        nn.init.zeros_(parameter)
    else:
        bound = parameter.shape[1:].numel() ** -0.5
        nn.init.uniform_(parameter, -bound, bound)
