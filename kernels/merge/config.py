"""The merges' configs. The heuristics were measured on an H100.

Outputs are token-major, and LSEs head-major. So a CTA takes a few heads of eight tokens, whose LSEs fill a
32-byte sector, and each of its threads loads 16 bytes of one row.
"""

from typing import Annotated, NamedTuple

from torch import Tensor

from kcli.kernels.runtime.config import Warps, configured, powers_of_2
from kcli.kernels.runtime.integers import ceil_div, next_power_of_2

_TILE_BYTES = 4096
_TOKENS_PER_SECTOR = 8

_Block = Annotated[int, powers_of_2(1, 2048)]


class PairConfig(NamedTuple):
    block_tokens: _Block
    block_heads: _Block
    block_dim: _Block
    num_warps: Warps


class StatesConfig(NamedTuple):
    block_tokens: _Block
    block_heads: _Block
    block_dim: _Block
    num_warps: Warps
    block_states: Annotated[int, powers_of_2(1, 64)]  # loaded at once
    vector: Annotated[int, powers_of_2(1, 32)]  # adjacent channels in a thread, up to block_dim


def row_tiles(config: PairConfig | StatesConfig, tokens: int, heads: int) -> int:
    return ceil_div(tokens, config.block_tokens) * ceil_div(heads, config.block_heads)


def _streaming_tile(heads: int, head_dim: int, itemsize: int) -> PairConfig:
    elements = _TILE_BYTES // itemsize
    block_dim = min(max(next_power_of_2(head_dim), 16 // itemsize), elements)
    rows = elements // block_dim
    block_heads = min(max(rows // _TOKENS_PER_SECTOR, 1), next_power_of_2(heads))
    return PairConfig(rows // block_heads, block_heads, block_dim, num_warps=8)


def _problem(output: Tensor) -> dict[str, object]:
    tokens, heads, head_dim = output.shape[-3:]
    return {"tokens": next_power_of_2(tokens), "heads": heads, "head_dim": head_dim, "dtype": output.dtype}


def pair_config(prefix_output: Tensor, suffix_output: Tensor) -> PairConfig:
    narrower = prefix_output if prefix_output.itemsize <= suffix_output.itemsize else suffix_output
    _, heads, head_dim = narrower.shape
    return configured(
        _streaming_tile(heads, head_dim, narrower.itemsize), narrower.device, **_problem(narrower)
    )


def states_config(outputs: Tensor) -> StatesConfig:
    return configured(
        _states_tile(outputs), outputs.device, states=next_power_of_2(len(outputs)), **_problem(outputs)
    )


def _states_tile(outputs: Tensor) -> StatesConfig:
    states, tokens, heads, head_dim = outputs.shape
    if states <= 16 or tokens * heads > 512:
        tile = _streaming_tile(heads, head_dim, outputs.itemsize)
        return StatesConfig(*tile, block_states=2, vector=16 // outputs.itemsize)
    # Too few rows to hide the latency of a long loop: use more CTAs, and load many states at once.
    block_dim = min(next_power_of_2(head_dim), 32)
    return StatesConfig(
        block_tokens=1, block_heads=1, block_dim=block_dim, num_warps=1, block_states=32, vector=block_dim
    )
