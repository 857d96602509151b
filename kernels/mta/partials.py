"""Summing the partials of the parameters' gradients. PyTorch's reduction is slow on so narrow a matrix."""

from typing import Annotated, NamedTuple

import torch
import triton
import triton.language as tl

from kcli.kernels.common.dependent_launch import pdl_launch_dependents, pdl_wait
from kcli.kernels.runtime.compat import INTERPRETING
from kcli.kernels.runtime.config import Warps, configured, powers_of_2
from kcli.kernels.runtime.integers import ceil_div, next_power_of_2
from kcli.kernels.runtime.launch import Launch, cache_by_sizes, compiler_options, pdl_options


class SumConfig(NamedTuple):
    block_partials: Annotated[int, powers_of_2(4, 4096)]
    block_parameters: Annotated[int, powers_of_2(1, 128)]
    num_warps: Warps


def sum_config(partials: int, by_parameter: bool) -> SumConfig:
    if INTERPRETING:  # its time follows the number of tiles, not their size
        return SumConfig(64 if by_parameter else 4, block_parameters=128, num_warps=4)
    if by_parameter:
        return SumConfig(2048 if partials > 256 else 256, block_parameters=1, num_warps=4)
    return SumConfig(512, block_parameters=8, num_warps=8)


@triton.jit(do_not_specialize=["partials", "weights", "parameters"])
def sum_partials_kernel(
    partials_ptr: tl.tensor,  # [parameters, partials] if BY_PARAMETER, and else its transpose
    weight_grad_ptr: tl.tensor,
    bias_grad_ptr: tl.tensor,  # for the parameters that follow the weights; or None
    partials: tl.tensor,
    weights: tl.tensor,
    parameters: tl.tensor,
    BY_PARAMETER: tl.constexpr,
    BLOCK_PARTIALS: tl.constexpr,
    BLOCK_PARAMETERS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK_PARAMETERS + tl.arange(0, BLOCK_PARAMETERS)[None, :]
    partials_ptr += index.to(tl.int64) * (partials if BY_PARAMETER else 1)
    sums = tl.zeros([BLOCK_PARTIALS, BLOCK_PARAMETERS], tl.float32)
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    for first in range(0, partials, BLOCK_PARTIALS):
        partial = first + tl.arange(0, BLOCK_PARTIALS)[:, None]
        offsets = partial.to(tl.int64) * (1 if BY_PARAMETER else parameters)
        sums += tl.load(partials_ptr + offsets, (partial < partials) & (index < parameters), 0.0)
    total = tl.sum(sums, axis=0, keep_dims=True)
    tl.store(weight_grad_ptr + index, total, index < weights)
    if bias_grad_ptr is not None:
        tl.store(bias_grad_ptr + (index - weights), total, (index >= weights) & (index < parameters))


@cache_by_sizes
def prepare_sum(partials: int, weights: int, biases: int, by_parameter: bool, device: torch.device) -> Launch:
    problem = {"partials": next_power_of_2(partials), "by_parameter": by_parameter}
    config = configured(sum_config(partials, by_parameter), device, **problem)
    return Launch(
        sum_partials_kernel,
        (ceil_div(weights + biases, config.block_parameters),),
        partials=partials,
        weights=weights,
        parameters=weights + biases,
        BY_PARAMETER=by_parameter,
        BLOCK_PARTIALS=config.block_partials,
        BLOCK_PARAMETERS=config.block_parameters,
        **compiler_options(config),
        **pdl_options(device),
    )
